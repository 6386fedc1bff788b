#include <ATen/ATen.h>
#include <ATen/Parallel.h>

#include "ops/backend.hpp"
#include "ops/cpu/tensors.hpp"

namespace kvpress::ops::cpu {
namespace {

HeadJob head_job(const CachedHeads& cache, const Segment& head, const float* queries, int64_t tokens, float* output) {
  return {Rows{bytes(cache.keys), 0, cache.format}.part(head.offset, head.length),
          Rows{bytes(cache.values), 0, cache.format}.part(head.offset, head.length),
          cache.positions.const_data_ptr<int32_t>() + head.offset,
          queries,
          tokens,
          output};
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
  c10::SmallVector<HeadJob, 16> single;
  c10::SmallVector<HeadJob, 16> several;
  int64_t token = 0;
  for (const auto& [cache, tokens] : sequences) {
    for (int64_t h = 0; h < std::ssize(cache.heads); ++h) {
      (tokens == 1 ? single : several)
          .push_back(head_job(cache, cache.heads[h], from.at(token, h * group), tokens, to.at(token, h * group)));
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
  std::vector<HeadJob> heads;
  auto* next = output.data_ptr<float>();
  for (const Segment& head : cache.heads) {
    heads.push_back(head_job(cache, head, from.at(0, std::ssize(heads) * group), from.tokens, next));
    next += head.length;
  }
  received_attention(job(heads, from, group, output.size(1), options), first_position, gather == Gather::peak);
  return output;
}

}  // namespace kvpress::ops::cpu
