#include "pretend_gpu/device/fused_attention.hpp"

#include <ATen/ATen.h>

#include <map>
#include <span>

namespace kvpress::pretend_gpu {
namespace {

void require(bool holds, const char* what) { TORCH_CHECK(holds, "pretend GPU: fused attention needs ", what); }

/// How many keys a query sees before and after its own. Negative for all.
struct Window {
  int64_t left;
  int64_t right;
};

void check_vectors(const at::Tensor& vectors, const at::Tensor& queries) {
  require(vectors.scalar_type() == at::kHalf || vectors.scalar_type() == at::kBFloat16, "a 16-bit type");
  require(vectors.dtype() == queries.dtype(), "one type for queries, keys and values");
  require(vectors.dim() == 3 && vectors.size(2) == queries.size(2), "[rows, heads, dim] with one dim");
  require(vectors.size(2) % 8 == 0, "a head size that is a multiple of 8");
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
  const auto ahead = [&](int64_t first_key) {  // The last query belongs to the last key.
    return at::arange(first_key, keys.size(0)) - at::arange(keys.size(0) - queries.size(0), keys.size(0)).unsqueeze(1);
  };
  const at::Tensor scores = at::bmm(by_head(queries), by_head(keys).transpose(1, 2)).mul_(scale);
  if (window.left >= 0) scores.masked_fill_(ahead(0) < -window.left, -INFINITY);
  const int64_t behind_all = std::max<int64_t>(0, keys.size(0) - queries.size(0));
  if (window.right >= 0) scores.slice(2, behind_all).masked_fill_(ahead(behind_all) > window.right, -INFINITY);
  const at::Tensor log_sums = scores.logsumexp(2, /*keepdim=*/true);
  const at::Tensor sees_nothing = log_sums.isneginf();
  // The real kernel rounds the weights to the inputs' type too.
  const at::Tensor weights = scores.softmax(2).masked_fill_(sees_nothing, 0).to(queries.dtype()).to(at::kFloat);
  return {at::bmm(weights, by_head(values)).transpose(0, 1), log_sums.masked_fill(sees_nothing, INFINITY).squeeze(2)};
}

/// The same. Under a causal mask it takes tiles of queries, without the keys that lie ahead of a whole tile.
std::pair<at::Tensor, at::Tensor> attend_in_tiles(const at::Tensor& queries, const at::Tensor& keys,
                                                  const at::Tensor& values, double scale, Window window) {
  constexpr int64_t tile = 256;
  if (queries.size(0) <= tile || window.right != 0 || keys.size(0) < queries.size(0))
    return attend(queries, keys, values, scale, window);
  std::vector<at::Tensor> outputs;
  std::vector<at::Tensor> log_sums;
  for (int64_t first = 0; first < queries.size(0); first += tile) {
    const int64_t later = std::max<int64_t>(0, queries.size(0) - first - tile);
    const int64_t seen = keys.size(0) - later;
    std::tie(outputs.emplace_back(), log_sums.emplace_back()) =
        attend(queries.slice(0, first, first + tile), keys.slice(0, 0, seen), values.slice(0, 0, seen), scale, window);
  }
  return {at::cat(outputs), at::cat(log_sums, 1)};
}

/// By name, because each version of LibTorch appends some.
using Arguments = std::map<std::string, c10::IValue>;

Arguments take_arguments(const c10::OperatorHandle& op, torch::jit::Stack& stack) {
  Arguments arguments;
  const size_t first = stack.size() - op.schema().arguments().size();
  for (size_t i = first; i < stack.size(); ++i) arguments[op.schema().arguments()[i - first].name()] = stack[i];
  stack.resize(first);
  return arguments;
}

int64_t number_in(const c10::IValue& argument) { return argument.isNone() ? -1 : argument.toInt(); }

/// What the two ops have in common.
struct PackedCall {
  at::Tensor queries;  ///< [rows, heads, dim], like the next two
  at::Tensor keys;
  at::Tensor values;
  c10::IValue query_offsets;
  c10::IValue key_offsets;
  c10::IValue key_counts;
  int64_t most_queries;
  int64_t most_keys;
  c10::IValue scale;
  Window window;

  int64_t sequences() const {
    require(query_offsets.isTensor() && key_offsets.isTensor(), "cum_seq_q and cum_seq_k here");
    const int64_t count = query_offsets.toTensor().numel() - 1;
    require(count > 0, "at least one sequence");
    require(count <= 65535, "at most 65535 sequences, as they are a dimension of its grid");
    return count;
  }

  /// Calls take(sequence, its first row, its output, its log-sum-exp, whether it has keys) for each.
  void run(const auto& take) const {
    for (const at::Tensor& vectors : {queries, keys, values}) check_vectors(vectors, queries);
    require(keys.sizes() == values.sizes() && queries.size(1) % keys.size(1) == 0,
            "values like the keys, whose heads divide the queries'");
    const double factor = scale.toOptional<double>().value_or(1 / std::sqrt(queries.size(2)));
    require(factor > 0, "a positive scale, as it masks and finds the highest score before it scales");
    const auto first_queries = table(query_offsets, sequences() + 1);
    const auto first_keys = table(key_offsets, sequences() + 1);
    const auto counts = key_counts.isNone() ? std::span<const int32_t>() : table(key_counts, sequences());
    for (int64_t s = 0; s < sequences(); ++s) {
      const int64_t entries = counts.empty() ? first_keys[s + 1] - first_keys[s] : counts[s];
      const auto cached = [&](const at::Tensor& all) { return rows(all, first_keys[s], entries, most_keys); };
      const at::Tensor own = rows(queries, first_queries[s], first_queries[s + 1] - first_queries[s], most_queries);
      const auto [output, log_sums] = attend_in_tiles(own, cached(keys), cached(values), factor, window);
      take(s, first_queries[s], output, log_sums, entries > 0);
    }
  }
};

}  // namespace

void flash_attention(const c10::OperatorHandle& op, torch::jit::Stack& stack) {
  Arguments arguments = take_arguments(op, stack);
  const PackedCall call{.queries = arguments["query"].toTensor(),
                        .keys = arguments["key"].toTensor(),
                        .values = arguments["value"].toTensor(),
                        .query_offsets = arguments["cum_seq_q"],
                        .key_offsets = arguments["cum_seq_k"],
                        .key_counts = arguments["seqused_k"],
                        .most_queries = arguments["max_q"].toInt(),
                        .most_keys = arguments["max_k"].toInt(),
                        .scale = arguments["scale"],
                        .window = {number_in(arguments["window_size_left"]),
                                   arguments["is_causal"].toBool() ? 0 : number_in(arguments["window_size_right"])}};
  require(call.queries.size(-1) <= 256, "a head size of up to 256");
  require(call.most_queries > 1 || call.queries.size(1) == call.keys.size(1),
          "a max_q above 1 for grouped heads here, as it would else lay out the log-sum-exp in another order");
  require(arguments["dropout_p"].toDouble() == 0 && !arguments["return_debug_mask"].toBool() &&
              arguments["alibi_slopes"].isNone() && arguments["block_table"].isNone(),
          "no dropout, ALiBi or pages here");

  const at::Tensor outputs = at::full_like(call.queries, NAN);
  const at::Tensor all_log_sums = at::full({call.queries.size(1), call.queries.size(0)}, NAN, at::kFloat);
  call.run([&](int64_t, int64_t first, const at::Tensor& output, const at::Tensor& log_sums, bool) {
    outputs.narrow(0, first, output.size(0)).copy_(output);
    all_log_sums.narrow(1, first, output.size(0)).copy_(log_sums);
  });
  torch::jit::push(stack, outputs, all_log_sums, at::empty({2}, at::kUInt64), at::empty({}, at::kUInt64), at::Tensor());
}

void efficient_attention(const c10::OperatorHandle& op, torch::jit::Stack& stack) {
  constexpr int64_t causal_from_last_key = 2;
  constexpr int64_t log_sums_alignment = 32;
  Arguments arguments = take_arguments(op, stack);
  const auto only_batch = [&](const char* name) {
    const at::Tensor& vectors = arguments[name].toTensor();
    require(vectors.dim() == 4 && vectors.size(0) == 1, "[1, rows, heads, dim]");
    require(vectors.size(2) == arguments["query"].toTensor().size(2), "as many heads of keys as of queries");
    return vectors[0];
  };
  const int64_t mask = arguments["custom_mask_type"].toInt();
  require((mask == 0 || mask == causal_from_last_key) && arguments["compute_log_sumexp"].toBool() &&
              arguments["dropout_p"].toDouble() == 0 && arguments["bias"].isNone() && arguments["window_size"].isNone(),
          "a log-sum-exp, and no mask from the first key, dropout, bias or window here");
  const PackedCall call{.queries = only_batch("query"),
                        .keys = only_batch("key"),
                        .values = only_batch("value"),
                        .query_offsets = arguments["cu_seqlens_q"],
                        .key_offsets = arguments["cu_seqlens_k"],
                        .key_counts = arguments["seqlen_k"],
                        .most_queries = number_in(arguments["max_seqlen_q"]),
                        .most_keys = number_in(arguments["max_seqlen_k"]),
                        .scale = arguments["scale"],
                        .window = {-1, mask == causal_from_last_key ? 0 : -1}};

  const int64_t padded = (call.most_queries + log_sums_alignment - 1) / log_sums_alignment * log_sums_alignment;
  const at::Tensor outputs = at::full(call.queries.sizes(), NAN, call.queries.options());
  const at::Tensor all_log_sums = at::full({call.sequences(), call.queries.size(1), padded}, NAN, at::kFloat);
  call.run([&](int64_t sequence, int64_t first, const at::Tensor& output, const at::Tensor& log_sums, bool has_keys) {
    // Without keys it writes no output, and a log-sum-exp that looks like any other.
    if (has_keys) outputs.narrow(0, first, output.size(0)).copy_(output);
    all_log_sums[sequence].narrow(1, 0, output.size(0)).copy_(has_keys ? log_sums : at::zeros_like(log_sums));
  });
  torch::jit::push(stack, outputs.unsqueeze(0), all_log_sums, at::empty({}, at::kLong), at::empty({}, at::kLong),
                   call.most_queries, call.most_keys);
}

}  // namespace kvpress::pretend_gpu
