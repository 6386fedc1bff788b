#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Parallel.h>

#include <deque>
#include <kvpress/ops/attention.hpp>
#include <kvpress/ops/kernels.hpp>
#include <kvpress/ops/rows.hpp>
#include <random>

#include "support/models.hpp"

using namespace kvpress;
using namespace kvpress::ops;

namespace {

constexpr std::array all_row_types{RowType::float32, RowType::bfloat16, RowType::float16, RowType::int8, RowType::int4};

/// A random batch on the CPU. Its sequences draw their sealed parts from one pool, as forks do.
class RandomBatch {
 public:
  RandomBatch(uint64_t seed, int64_t most_entries)
      : random_(seed), generator_(at::detail::createCPUGenerator(seed)), horizon_(between(1, most_entries)) {
    options = {.scale = 2 / std::sqrt(dim_), .sliding_window = one_in(2) ? between(1, 2 * horizon_) : 0};
    std::vector<CachedHeads> pool;
    for (int64_t i = between(1, 6); i > 0; --i) pool.push_back(random_part(0));
    int64_t all_tokens = 0;
    for (int64_t i = between(1, 4); i > 0; --i) {
      std::ranges::shuffle(pool, random_);
      const int64_t tokens = one_in(2) ? 1 : between(2, 36);
      tables_.emplace_back(pool.begin(), pool.begin() + between(0, std::ssize(pool)));
      sequences.push_back({random_part(tokens), tokens, tables_.back()});
      all_tokens += tokens;
    }
    queries = normal({all_tokens, heads_ * between(1, 5), dim_});
  }

  std::vector<AttentionSequence> on(at::Device device) {
    std::map<const c10::TensorImpl*, at::Tensor> copies;  // What was shared stays so.
    const auto move = [&](CachedHeads& part) {
      for (at::Tensor* const plane : {&part.keys, &part.values, &part.positions, &part.bias}) {
        if (plane->defined()) *plane = copies.emplace(plane->unsafeGetTensorImpl(), plane->to(device)).first->second;
      }
    };
    std::vector<AttentionSequence> moved = sequences;
    for (AttentionSequence& sequence : moved) {
      move(sequence.cache);
      std::ranges::for_each(tables_.emplace_back(sequence.sealed.begin(), sequence.sealed.end()), move);
      sequence.sealed = tables_.back();
    }
    return moved;
  }

  at::Tensor queries;
  std::vector<AttentionSequence> sequences;
  AttentionOptions options;

 private:
  int64_t between(int64_t least, int64_t most) { return least + static_cast<int64_t>(random_() % (most - least + 1)); }
  bool one_in(int64_t count) { return between(1, count) == 1; }
  at::Tensor normal(at::IntArrayRef shape) { return at::randn(shape, generator_, at::kFloat); }

  /// Some positions before the horizon, and then those of `tokens` queries. The rows between heads hold NaN.
  CachedHeads random_part(int64_t tokens) {
    std::vector<Segment>& heads = segments_.emplace_back();
    std::vector<int32_t> positions;
    const int64_t limit = one_in(3) ? between(0, horizon_) : horizon_;
    const int64_t first_query = horizon_ + between(0, 40);
    for (int64_t h = 0; h < heads_; ++h) {
      positions.resize(positions.size() + between(0, 3), -7);
      const int64_t offset = std::ssize(positions);
      const int64_t rarity = between(0, 4);
      for (int32_t position = 0; rarity > 0 && position < limit; ++position) {
        if (one_in(rarity)) positions.push_back(position);
      }
      for (int64_t token = 0; token < tokens; ++token) positions.push_back(static_cast<int32_t>(first_query + token));
      heads.push_back({offset, std::ssize(positions) - offset});
    }
    const at::Tensor position_plane = at::tensor(positions, at::kInt);
    const at::Tensor unused = position_plane < 0;
    RowFormat format{mixed_ ? all_row_types[between(0, 4)] : usual_type_, dim_};
    if (tokens > 0 && format.quantized()) format.type = RowType::float32;  // Only sealed parts are quantized.
    const auto plane = [&] {
      return encode_rows(normal({unused.size(0), dim_}).masked_fill(unused.unsqueeze(1), NAN), format);
    };
    CachedHeads part{plane(), plane(), position_plane, heads, format};
    if (biased_ && one_in(2)) part.bias = (2 * normal({unused.size(0)})).masked_fill(unused, NAN);
    return part;
  }

  std::mt19937_64 random_;
  at::Generator generator_;
  int64_t horizon_;  ///< Sealed entries lie before it, and queries from it on.
  int64_t heads_ = between(1, 3);
  int64_t dim_ = std::array<int64_t, 5>{7, 16, 40, 64, 72}[between(0, 4)];
  bool mixed_ = one_in(2);
  bool biased_ = one_in(2);
  RowType usual_type_ = all_row_types[between(0, 4)];
  std::deque<std::vector<Segment>> segments_;
  std::deque<std::vector<CachedHeads>> tables_;
};

/// The definition, in float64: each query head scores all rows of all parts, and a mask leaves those that it may see.
at::Tensor dense_softmax(const at::Tensor& queries, const AttentionSequence& sequence,
                         const AttentionOptions& options) {
  std::vector<CachedHeads> parts(sequence.sealed.begin(), sequence.sealed.end());
  parts.push_back(sequence.cache);
  std::vector<at::Tensor> outputs;
  for (int64_t q = 0; q < queries.size(1); ++q) {
    const int64_t h = q * std::ssize(sequence.cache.heads) / queries.size(1);
    const int64_t end = sequence.cache.heads[h].end();
    const at::Tensor own_positions = sequence.cache.positions.slice(0, end - sequence.tokens, end).unsqueeze(1);
    std::vector<at::Tensor> logits;
    std::vector<at::Tensor> values;
    for (const CachedHeads& part : parts) {
      const at::Tensor row = at::arange(part.positions.size(0));
      at::Tensor seen = (row >= part.heads[h].offset) & (row < part.heads[h].end()) & (part.positions <= own_positions);
      if (options.sliding_window > 0) seen &= part.positions > own_positions - options.sliding_window;
      const at::Tensor keys = decode_rows(part.keys, part.format).to(at::kDouble);
      at::Tensor own = queries.select(1, q).to(at::kDouble).mm(keys.t()) * options.scale;
      if (part.bias.defined()) own += part.bias;
      logits.push_back(own.masked_fill(~seen, -INFINITY));
      values.push_back(decode_rows(part.values, part.format).to(at::kDouble).nan_to_num());
    }
    outputs.push_back(at::cat(logits, 1).softmax(1).mm(at::cat(values)));
  }
  return at::stack(outputs, 1);
}

/// Kernels for several tokens may round the queries and the weights to a part's 16-bit type.
double allowed_error(const AttentionSequence& sequence, at::ScalarType query_type) {
  const auto uses = [&](RowType type) {
    const auto has_it = [&](const CachedHeads& part) { return part.format.type == type; };
    return row_type(query_type) == type ||
           (sequence.tokens > 1 && (has_it(sequence.cache) || std::ranges::any_of(sequence.sealed, has_it)));
  };
  if (uses(RowType::bfloat16)) return 0x1p-6;
  return uses(RowType::float16) ? 0x1p-9 : 2e-5;
}

/// Calls visit(sequence, its rows of a tensor) for each sequence.
void for_each_sequence(std::span<const AttentionSequence> sequences, const auto& visit) {
  int64_t first = 0;
  for (const AttentionSequence& sequence : sequences) {
    CAPTURE(first, sequence.tokens, sequence.sealed.size());
    visit(sequence, [&](const at::Tensor& all) { return all.narrow(0, first, sequence.tokens); });
    first += sequence.tokens;
  }
}

}  // namespace

TEST_CASE("attention over random sealed parts equals a dense softmax under the true mask") {
  const at::Device device = test::device();
  const Kernels kernels = GENERATE(Kernels::tuned, Kernels::reference);
  const bool small = !device.is_cpu();  // The GPU may be emulated.
  for (uint64_t seed = 0; seed < (small ? 45 : 120); ++seed) {
    CAPTURE(kernels, seed);
    RandomBatch batch(seed, small ? 70 : 700);
    const at::ScalarType type =
        device.is_cpu() ? at::kFloat : std::array{at::kFloat, at::kBFloat16, at::kHalf}[seed % 3];
    const at::Tensor queries = batch.queries.to(type);
    const at::Tensor got = [&] {
      const KernelScope scope(kernels);
      return attention(queries.to(device), batch.on(device), batch.options).cpu();
    }();
    for_each_sequence(batch.sequences, [&](const AttentionSequence& sequence, const auto& own) {
      const at::Tensor expected = dense_softmax(own(queries), sequence, batch.options);
      const at::Tensor errors = at::norm(own(got) - expected, 2, {1, 2}) / expected.norm(2, {1, 2});
      CHECK(errors.max().item<double>() < allowed_error(sequence, type));
    });
  }
}

TEST_CASE("on the CPU, neither batch mates nor the thread count change a bit of a sequence's attention") {
  const KernelScope scope(Kernels::tuned);
  const int threads = at::get_num_threads();
  for (uint64_t seed = 1000; seed < 1080; ++seed) {
    CAPTURE(seed);
    const RandomBatch batch(seed, 900);
    at::set_num_threads(3);
    const at::Tensor together = attention(batch.queries, batch.sequences, batch.options);
    at::set_num_threads(1);
    for_each_sequence(batch.sequences, [&](const AttentionSequence& sequence, const auto& own) {
      CHECK(attention(own(batch.queries), {&sequence, 1}, batch.options).equal(own(together)));
    });
  }
  at::set_num_threads(threads);
}

TEST_CASE("a bias of log(2) counts an entry twice, and the lowest float hides it") {
  const KernelScope scope(GENERATE(Kernels::tuned, Kernels::reference));
  const int64_t tokens = GENERATE(1, 18);
  const at::Device device = test::device();
  const auto part_of = [&](const Segment& head, int64_t first_position) {
    return CachedHeads{at::randn({head.length, 8}).to(device),
                       at::randn({head.length, 8}).to(device),
                       at::arange(first_position, first_position + head.length, at::kInt).to(device),
                       {&head, 1},
                       {RowType::float32, 8}};
  };
  const Segment document{0, 40};
  const Segment question{0, tokens};
  const CachedHeads sealed = part_of(document, 0);
  const CachedHeads open = part_of(question, 40);
  const at::Tensor queries = at::randn({tokens, 2, 8}).to(device);
  const auto after = [&](const std::vector<CachedHeads>& parts) {
    return attention(queries, std::array{AttentionSequence{open, tokens, parts}}, {});
  };
  const auto biased = [&](float bias) {
    CachedHeads part = sealed;
    part.bias = at::full({document.length}, bias).to(device);
    return part;
  };
  CHECK(test::max_difference(after({biased(std::log(2.0F))}), after({sealed, sealed})) < 1e-5);
  CHECK(test::max_difference(after({biased(std::numeric_limits<float>::lowest())}), after({})) < 1e-5);
}

TEST_CASE("attention refuses a sealed part or a bias that would take a kernel out of bounds") {
  const std::array<Segment, 2> heads{{{0, 3}, {3, 3}}};
  const CachedHeads good{at::zeros({6, 8}), at::zeros({6, 8}), at::arange(6, at::kInt), heads, {RowType::float32, 8}};
  const auto attend = [](const CachedHeads& open, const CachedHeads& sealed) {
    return attention(at::zeros({1, 2, 8}), std::array{AttentionSequence{open, 1, {&sealed, 1}}}, {});
  };
  CachedHeads bad = good;
  bad.heads = std::span(heads).first(1);
  CHECK_REFUSED(attend(good, bad), "a sealed part has 1 heads of dim 8");
  bad = {at::zeros({6, 4}), at::zeros({6, 4}), good.positions, heads, {RowType::float32, 4}};
  CHECK_REFUSED(attend(good, bad), "a sealed part has 2 heads of dim 4");
  bad = {at::zeros({5, 8}), at::zeros({5, 8}), at::arange(5, at::kInt), heads, good.format};
  CHECK_REFUSED(attend(good, bad), "does not fit");
  bad = good;
  bad.format.type = RowType::int8;
  CHECK_REFUSED(attend(good, bad), "of the cache's format");
  for (const at::Tensor& bias :
       {at::zeros({5}), at::zeros({6}, at::kHalf), at::zeros({6, 1}), at::zeros({6, 2}).select(1, 0)}) {
    bad = good;
    bad.bias = bias;
    CHECK_REFUSED(attend(good, bad), "a float32 bias for each row");
    CHECK_REFUSED(attend(bad, good), "a float32 bias for each row");
  }
}
