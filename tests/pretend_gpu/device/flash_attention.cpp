#include "pretend_gpu/device/flash_attention.hpp"

#include <ATen/ATen.h>

#include <map>
#include <span>

namespace kvpress::pretend_gpu {
namespace {

void require(bool holds, const char* what) { TORCH_CHECK(holds, "pretend GPU: flash attention needs ", what); }

/// How many keys a query sees before and after its own. Negative for all.
struct Window {
  int64_t left;
  int64_t right;
};

void check_vectors(const at::Tensor& vectors, const at::Tensor& queries) {
  require(vectors.scalar_type() == at::kHalf || vectors.scalar_type() == at::kBFloat16, "a 16-bit type");
  require(vectors.dtype() == queries.dtype(), "one type for queries, keys and values");
  require(vectors.dim() == 3 && vectors.size(2) == queries.size(2), "[rows, heads, dim] with one dim");
  require(vectors.size(2) % 8 == 0 && vectors.size(2) <= 256, "a head size that is a multiple of 8, up to 256");
  require(vectors.stride(2) == 1, "a contiguous last dimension");
  require(vectors.storage_offset() % 8 == 0 && vectors.stride(0) % 8 == 0 && vectors.stride(1) % 8 == 0,
          "rows that are aligned to 16 bytes");
}

std::span<const int32_t> table(const c10::IValue& argument, int64_t size) {
  const at::Tensor& numbers = argument.toTensor();
  require(numbers.scalar_type() == at::kInt && numbers.is_contiguous(), "contiguous int32 offsets and lengths");
  require(numbers.sizes() == at::IntArrayRef{size}, "an offset for each sequence and one more, and a length for each");
  return {numbers.const_data_ptr<int32_t>(), static_cast<size_t>(size)};
}

at::Tensor rows(const at::Tensor& vectors, int64_t first, int64_t count, int64_t most) {
  require(first >= 0 && count >= 0 && first + count <= vectors.size(0), "sequences within their tensors");
  require(count <= most, "max_q and max_k to cover the longest sequence");
  return vectors.narrow(0, first, count);
}

/// One sequence, as [rows, heads, dim]. Returns the output and the log-sum-exp, [heads, queries].
std::pair<at::Tensor, at::Tensor> attend(const at::Tensor& queries, const at::Tensor& keys, const at::Tensor& values,
                                         double scale, Window window) {
  const auto by_head = [&](const at::Tensor& vectors) {
    return vectors.to(at::kFloat).transpose(0, 1).repeat_interleave(queries.size(1) / vectors.size(1), 0);
  };
  // The last query belongs to the last key.
  const at::Tensor ahead =
      at::arange(keys.size(0)) - at::arange(keys.size(0) - queries.size(0), keys.size(0)).unsqueeze(1);
  at::Tensor scores = at::bmm(by_head(queries), by_head(keys).transpose(1, 2)) * scale;
  if (window.left >= 0) scores.masked_fill_(ahead < -window.left, -INFINITY);
  if (window.right >= 0) scores.masked_fill_(ahead > window.right, -INFINITY);
  const at::Tensor log_sums = scores.logsumexp(2, /*keepdim=*/true);
  const at::Tensor sees_nothing = log_sums.isneginf();
  // The real kernel rounds the weights to the inputs' type too.
  const at::Tensor weights = (scores - log_sums).exp().masked_fill(sees_nothing, 0).to(queries.dtype()).to(at::kFloat);
  return {at::bmm(weights, by_head(values)).transpose(0, 1), log_sums.masked_fill(sees_nothing, INFINITY).squeeze(2)};
}

}  // namespace

void flash_attention(const c10::OperatorHandle& op, torch::jit::Stack& stack) {
  // By name, because each version of LibTorch appends some.
  std::map<std::string, c10::IValue> arguments;
  const size_t first = stack.size() - op.schema().arguments().size();
  for (size_t i = first; i < stack.size(); ++i) arguments[op.schema().arguments()[i - first].name()] = stack[i];
  stack.resize(first);
  const auto number = [&](const char* name) { return arguments[name].isNone() ? -1 : arguments[name].toInt(); };

  const at::Tensor queries = arguments["query"].toTensor();
  const at::Tensor keys = arguments["key"].toTensor();
  const at::Tensor values = arguments["value"].toTensor();
  for (const at::Tensor& vectors : {queries, keys, values}) check_vectors(vectors, queries);
  require(keys.sizes() == values.sizes() && queries.size(1) % keys.size(1) == 0,
          "values like the keys, whose heads divide the queries'");
  require(arguments["cum_seq_q"].isTensor() && arguments["cum_seq_k"].isTensor(), "cum_seq_q and cum_seq_k here");
  require(arguments["dropout_p"].toDouble() == 0 && !arguments["return_debug_mask"].toBool() &&
              arguments["alibi_slopes"].isNone() && arguments["block_table"].isNone(),
          "no dropout, ALiBi or pages here");

  const int64_t sequences = arguments["cum_seq_q"].toTensor().numel() - 1;
  require(sequences > 0, "at least one sequence");
  const auto query_offsets = table(arguments["cum_seq_q"], sequences + 1);
  const auto key_offsets = table(arguments["cum_seq_k"], sequences + 1);
  const auto key_counts =
      arguments["seqused_k"].isNone() ? std::span<const int32_t>() : table(arguments["seqused_k"], sequences);
  const double scale = arguments["scale"].toOptional<double>().value_or(1 / std::sqrt(queries.size(2)));
  const Window window{number("window_size_left"), arguments["is_causal"].toBool() ? 0 : number("window_size_right")};

  const at::Tensor output = at::full_like(queries, NAN);
  const at::Tensor log_sums = at::full({queries.size(1), queries.size(0)}, NAN, at::kFloat);
  for (int64_t s = 0; s < sequences; ++s) {
    const int64_t tokens = query_offsets[s + 1] - query_offsets[s];
    const int64_t entries = key_counts.empty() ? key_offsets[s + 1] - key_offsets[s] : key_counts[s];
    const auto cached = [&](const at::Tensor& all) { return rows(all, key_offsets[s], entries, number("max_k")); };
    const auto [own_output, own_log_sums] =
        attend(rows(queries, query_offsets[s], tokens, number("max_q")), cached(keys), cached(values), scale, window);
    output.narrow(0, query_offsets[s], tokens).copy_(own_output);
    log_sums.narrow(1, query_offsets[s], tokens).copy_(own_log_sums);
  }
  torch::jit::push(stack, output, log_sums, at::empty({2}, at::kUInt64), at::empty({}, at::kUInt64), at::Tensor());
}

}  // namespace kvpress::pretend_gpu
