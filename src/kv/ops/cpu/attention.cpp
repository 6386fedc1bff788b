#include <ATen/ATen.h>
#include <ATen/Parallel.h>

#include "ops/backend.hpp"
#include "ops/cpu/tensors.hpp"
#include "ops/parts.hpp"

namespace kvpress::ops::cpu {
namespace {

HeadPart head_part(const CachedHeads& part, const Segment& head) {
  return {.keys = Rows{bytes(part.keys), 0, part.format}.part(head.offset, head.length),
          .values = Rows{bytes(part.values), 0, format_of_values(part)}.part(head.offset, head.length),
          .positions = part.positions.const_data_ptr<int32_t>() + head.offset};
}

/// With what only attention() takes.
HeadPart attended_head_part(const CachedHeads& part, int64_t h) {
  const Segment& head = part.heads[h];
  HeadPart result = head_part(part, head);
  if (part.calibration.defined()) result.calibration = bytes(part.calibration) + h * row_bytes(part.calibration);
  if (part.bias.defined()) result.bias = part.bias.const_data_ptr<float>() + head.offset;
  return result;
}

AttentionJob job(std::span<const HeadJob> heads, const Vectors& queries, int64_t group, int64_t output_stride,
                 const AttentionOptions& options) {
  return {heads,
          group,
          queries.token_stride,
          queries.head_stride,
          output_stride,
          static_cast<float>(options.scale),
          options.sliding_window,
          at::get_num_threads()};
}

}  // namespace

at::Tensor attention(const at::Tensor& queries, std::span<const AttentionSequence> sequences,
                     const AttentionOptions& options) {
  at::Tensor output = empty(queries.sizes());
  const Vectors from = vectors(queries);
  const Vectors to = vectors(output);
  const int64_t group = from.heads / std::ssize(sequences[0].cache.heads);
  c10::SmallVector<HeadPart, 64> parts;
  parts.reserve(count_head_parts(sequences));  // The jobs point into it.
  c10::SmallVector<HeadJob, 16> single;
  c10::SmallVector<HeadJob, 16> several;
  int64_t token = 0;
  for (const AttentionSequence& sequence : sequences) {
    const int64_t tokens = sequence.tokens;
    for (int64_t h = 0; h < std::ssize(sequence.cache.heads); ++h) {
      const HeadPart* const first = parts.end();
      for_head_parts(sequence, h, [&](const CachedHeads& part, const Segment& /*head*/) {
        parts.push_back(attended_head_part(part, h));
      });
      (tokens == 1 ? single : several)
          .push_back({std::span(first, parts.end()), from.at(token, h * group), tokens, to.at(token, h * group)});
    }
    token += tokens;
  }
  if (!single.empty()) decode_attention(job(single, from, group, to.token_stride, options));
  if (!several.empty()) prefill_attention(job(several, from, group, to.token_stride, options));
  return output;
}

at::Tensor received_attention(const at::Tensor& queries, int64_t first_position, const CachedHeads& cache,
                              const AttentionOptions& options, Gather gather) {
  const Vectors from = vectors(queries);
  const int64_t group = from.heads / std::ssize(cache.heads);
  at::Tensor output = empty({group, total_length(cache.heads)});
  std::vector<HeadPart> parts;
  for (const Segment& head : cache.heads) parts.push_back(head_part(cache, head));
  std::vector<HeadJob> heads;
  auto* next = output.data_ptr<float>();
  for (const HeadPart& part : parts) {
    heads.push_back({{&part, 1}, from.at(0, std::ssize(heads) * group), from.tokens, next});
    next += part.keys.count;
  }
  received_attention(job(heads, from, group, output.size(1), options), first_position, gather == Gather::peak);
  return output;
}

}  // namespace kvpress::ops::cpu
