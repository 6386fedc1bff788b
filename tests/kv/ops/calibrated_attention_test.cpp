#include <ATen/Parallel.h>
#include <sys/mman.h>
#include <unistd.h>

#include <deque>
#include <kvpress/ops/attention.hpp>
#include <random>

#include "ops/calibrated_rows.hpp"
#include "ops/calibration.hpp"

using namespace kvpress;
using namespace kvpress::ops;
using namespace kvpress::test::calibrated;
using kvpress::test::relative_error;

namespace {

/// Sylvester's construction, repeated along the diagonal.
at::Tensor hadamard_by_hand(int64_t dim) {
  at::Tensor block = at::ones({1, 1}, at::kDouble);
  while (dim % (2 * block.size(0)) == 0)
    block = at::cat({at::cat({block, block}, 1), at::cat({block, -block}, 1)}) / std::sqrt(2.0);
  return at::kron(at::eye(dim / block.size(0), at::kDouble), block);
}

/// The plain keys and values of head `h`, in float64.
std::pair<at::Tensor, at::Tensor> head_by_hand(const CachedHeads& part, int64_t h) {
  const auto own = [&](const at::Tensor& plane) { return plane.narrow(0, part.heads[h].offset, part.heads[h].length); };
  const at::Tensor keys = decoded_by_hand(own(part.keys), part.format);
  const at::Tensor values = decoded_by_hand(own(part.values), part.value_format.value_or(part.format));
  if (!part.calibration.defined()) return {keys, values};
  const at::Tensor terms = part.calibration[h].to(at::kDouble);
  const at::Tensor turn = hadamard_by_hand(part.format.dim);
  return {keys.mm(turn) / terms[1] + terms[0], values.mm(turn) + terms[2]};
}

at::Tensor attention_by_hand(const at::Tensor& queries, const AttentionSequence& sequence,
                             const AttentionOptions& options) {
  std::vector<CachedHeads> parts(sequence.sealed.begin(), sequence.sealed.end());
  parts.push_back(sequence.cache);
  const std::vector<at::Tensor> groups =
      queries.to(at::kDouble).transpose(0, 1).chunk(std::ssize(sequence.cache.heads));
  std::vector<at::Tensor> outputs;
  for (int64_t h = 0; h < std::ssize(groups); ++h) {
    const int64_t end = sequence.cache.heads[h].end();
    const at::Tensor query_positions = sequence.cache.positions.slice(0, end - sequence.tokens, end).unsqueeze(1);
    std::vector<at::Tensor> logits;
    std::vector<at::Tensor> all_values;
    for (const CachedHeads& part : parts) {
      const auto own = [&](const at::Tensor& plane) {
        return plane.narrow(0, part.heads[h].offset, part.heads[h].length);
      };
      const auto [keys, values] = head_by_hand(part, h);
      const at::Tensor distance = query_positions - own(part.positions);
      at::Tensor hidden = distance < 0;
      if (options.sliding_window > 0) hidden |= distance >= options.sliding_window;
      at::Tensor products = groups[h].matmul(keys.t()) * options.scale;
      if (part.bias.defined()) products += own(part.bias);
      logits.push_back(products.masked_fill(hidden, -INFINITY));
      all_values.push_back(values);
    }
    outputs.push_back(at::cat(logits, 2).softmax(2).matmul(at::cat(all_values)));
  }
  return at::cat(outputs).transpose(0, 1);
}

CachedHeads on_test_device(CachedHeads part) {
  for (at::Tensor* const plane : {&part.keys, &part.values, &part.positions, &part.bias, &part.calibration}) {
    if (plane->defined()) *plane = plane->to(test::device());
  }
  return part;
}

/// Sequences on the CPU that draw their sealed parts from one pool. The rows between heads hold NaN.
class CalibratedBatch {
 public:
  CalibratedBatch(uint64_t seed, int64_t most_entries)
      : random_(seed), dim_(awkward_dims[seed % awkward_dims.size()]), horizon_(between(1, most_entries)) {
    options = {.scale = 1 / std::sqrt(dim_), .sliding_window = one_in(3) ? between(1, 2 * horizon_) : 0};
    for (int64_t i = between(1, 3); i > 0; --i) pool.push_back(sealed_part());
    // The same rows mean something else under another calibration.
    pool.push_back(pool[0]);
    pool.back().calibration = random_calibration();
    int64_t all_tokens = 0;
    for (int64_t i = between(1, 3); i > 0; --i) {
      std::ranges::shuffle(pool, random_);
      const int64_t tokens = one_in(2) ? 1 : between(2, 20);
      tables_.emplace_back(pool.begin(), pool.begin() + between(1, std::ssize(pool)));
      const RowFormat format{one_in(4) ? RowType::float16 : RowType::float32, dim_};
      sequences.push_back({random_part(tokens, format, format), tokens, tables_.back()});
      all_tokens += tokens;
    }
    queries = normal({all_tokens, heads_ * between(1, 5), dim_});
  }

  at::Tensor attend_on_test_device() {
    std::vector<AttentionSequence> moved = sequences;
    for (AttentionSequence& sequence : moved) {
      sequence.cache = on_test_device(sequence.cache);
      std::ranges::transform(sequence.sealed, std::back_inserter(tables_.emplace_back()), on_test_device);
      sequence.sealed = tables_.back();
    }
    return attention(queries.to(test::device()), moved, options).cpu();
  }

  /// attend(queries, sequence) for each sequence alone, joined.
  at::Tensor one_by_one(const auto& attend) const {
    std::vector<at::Tensor> outputs;
    for (int64_t first = 0; const AttentionSequence& sequence : sequences) {
      outputs.push_back(attend(queries.narrow(0, first, sequence.tokens), sequence));
      first += sequence.tokens;
    }
    return at::cat(outputs);
  }

  at::Tensor queries;
  std::vector<CachedHeads> pool;
  std::vector<AttentionSequence> sequences;
  AttentionOptions options;

 private:
  int64_t between(int64_t least, int64_t most) { return least + static_cast<int64_t>(random_() % (most - least + 1)); }
  bool one_in(int64_t count) { return between(1, count) == 1; }
  at::Tensor normal(at::IntArrayRef shape) { return seeded_normal(shape, random_()); }

  RowFormat random_format() {
    if (one_in(6)) return {RowType::float16, dim_};
    return {calibrated_types[between(0, 3)], dim_};
  }

  at::Tensor random_calibration() {
    const at::Tensor terms = normal({heads_, 3, dim_});
    terms.select(1, 1).copy_((terms.select(1, 1) / 2).exp() * normal({heads_, dim_}).sign());
    return terms.to(at::kBFloat16);
  }

  CachedHeads sealed_part() {
    const RowFormat keys = random_format();
    CachedHeads part = random_part(0, keys, random_format());
    if (!one_in(6)) part.calibration = one_in(2) && !pool.empty() ? pool[0].calibration : random_calibration();
    if (one_in(2)) part.bias = (2 * normal(part.positions.sizes())).masked_fill(part.positions < 0, NAN);
    return part;
  }

  /// Some positions before the horizon, and then those of `tokens` queries.
  CachedHeads random_part(int64_t tokens, RowFormat key_format, RowFormat value_format) {
    std::vector<Segment>& heads = segments_.emplace_back();
    std::vector<int32_t> positions;
    for (int64_t h = 0; h < heads_; ++h) {
      positions.resize(positions.size() + between(0, 2), -1);
      const int64_t offset = std::ssize(positions);
      const int64_t rarity = tokens > 0 ? 20 : between(0, 3);
      for (int32_t position = 0; position < horizon_ + tokens; ++position) {
        if (position >= horizon_ || (rarity > 0 && one_in(rarity))) positions.push_back(position);
      }
      heads.push_back({offset, std::ssize(positions) - offset});
    }
    CachedHeads part{.positions = at::tensor(positions, at::kInt), .heads = heads, .format = key_format};
    const auto plane = [&](RowFormat format) {
      const at::Tensor vectors = normal({std::ssize(positions), dim_});
      return encode_rows(vectors.masked_fill(part.positions.unsqueeze(1) < 0, NAN), format);
    };
    part.keys = plane(key_format);
    part.values = plane(value_format);
    if (value_format != key_format) part.value_format = value_format;
    return part;
  }

  std::mt19937_64 random_;
  int64_t dim_;
  int64_t horizon_;  ///< Sealed entries lie before it, and queries from it on.
  int64_t heads_ = between(1, 3);
  std::deque<std::vector<Segment>> segments_;
  std::deque<std::vector<CachedHeads>> tables_;
};

/// One head of `keys` and `values` ([rows, dim]), calibrated from themselves and from `queries` ([tokens, group, dim]).
CachedHeads sealed_from(const at::Tensor& keys, const at::Tensor& values, const at::Tensor& queries,
                        const Segment& head, RowType type) {
  const RowFormat format{type, keys.size(1)};
  const at::Tensor query_sizes = queries.flatten(0, 1).square().mean(0, true).sqrt();
  const at::Tensor calibration = calibrate(keys.unsqueeze(0), values.unsqueeze(0), query_sizes);
  return {.keys = encode_rows(to_stored_keys(keys, calibration[0]), format),
          .values = encode_rows(to_stored_values(values, calibration[0]), format),
          .positions = at::arange(head.length, keys.options().dtype(at::kInt)),
          .heads = {&head, 1},
          .format = format,
          .calibration = calibration};
}

/// Of `queries` ([tokens, group, dim]) to `sealed`, one head, with their own entries hidden by a bias.
at::Tensor attention_to(const CachedHeads& sealed, const at::Tensor& queries) {
  const int64_t tokens = queries.size(0);
  const int64_t dim = queries.size(2);
  const Segment head{0, tokens};
  const CachedHeads open{.keys = queries.new_zeros({tokens, dim}),
                         .values = queries.new_zeros({tokens, dim}),
                         .positions = at::arange(tokens, sealed.positions.options()) + sealed.positions.size(0),
                         .heads = {&head, 1},
                         .format = {RowType::float32, dim},
                         .bias = queries.new_full({tokens}, -1e30)};
  return attention(queries, std::array{AttentionSequence{open, tokens, {&sealed, 1}}}, {1 / std::sqrt(dim)});
}

/// A copy of a small plane that ends where readable memory does.
at::Tensor before_unreadable_page(const at::Tensor& plane) {
  const int64_t page = sysconf(_SC_PAGESIZE);
  REQUIRE(plane.numel() <= page);
  auto* const pages =
      static_cast<uint8_t*>(mmap(nullptr, 2 * page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
  REQUIRE(mprotect(pages + page, page, PROT_NONE) == 0);
  return at::from_blob(
             pages + page - plane.numel(), plane.sizes(), [=](void*) { munmap(pages, 2 * page); }, at::kByte)
      .copy_(plane);
}

}  // namespace

TEST_CASE("attention over random calibrated parts equals a dense softmax over rows decoded by hand") {
  const bool small = !test::device().is_cpu();  // The GPU may be emulated.
  for (uint64_t seed = 0; seed < (small ? 10 : 80); ++seed) {
    CAPTURE(seed);
    CalibratedBatch batch(seed, small ? 40 : 600);
    const at::Tensor expected = batch.one_by_one([&](const at::Tensor& queries, const AttentionSequence& sequence) {
      return attention_by_hand(queries, sequence, batch.options);
    });
    for_each_implementation([&] { CHECK(relative_error(batch.attend_on_test_device(), expected) < 1e-5); });
  }
}

TEST_CASE("the plain keys and values of a part in any format equal those decoded by hand") {
  for (uint64_t seed = 100; seed < 130; ++seed) {
    CAPTURE(seed);
    const CalibratedBatch batch(seed, 30);
    for (const CachedHeads& part : batch.pool) {
      const at::Tensor all_keys = plain_keys(on_test_device(part));
      const at::Tensor all_values = plain_values(on_test_device(part));
      for (int64_t h = 0; h < std::ssize(part.heads); ++h) {
        const auto [keys, values] = head_by_hand(part, h);
        CHECK(relative_error(all_keys.narrow(0, part.heads[h].offset, part.heads[h].length), keys) < 1e-5);
        CHECK(relative_error(all_values.narrow(0, part.heads[h].offset, part.heads[h].length), values) < 1e-5);
      }
    }
  }
}

TEST_CASE("on the CPU, neither batch mates nor the thread count change a bit of attention over calibrated parts") {
  const KernelScope scope(Kernels::tuned);
  const int threads = at::get_num_threads();
  for (uint64_t seed = 200; seed < 240; ++seed) {
    CAPTURE(seed);
    const CalibratedBatch batch(seed, 700);
    at::set_num_threads(3);
    const at::Tensor together = attention(batch.queries, batch.sequences, batch.options);
    at::set_num_threads(1);
    CHECK(together.equal(batch.one_by_one([&](const at::Tensor& queries, const AttentionSequence& sequence) {
      return attention(queries, {&sequence, 1}, batch.options);
    })));
  }
  at::set_num_threads(threads);
}

TEST_CASE("with calibration, channels with large offsets or spreads cost attention nothing") {
  const RowType type = GENERATE(RowType::int4, RowType::int3, RowType::int2);
  const Segment head{0, 300};
  const at::Tensor keys = seeded_normal({head.length, 64}, 5).to(test::device());
  const at::Tensor values = seeded_normal({head.length, 64}, 6).to(test::device());
  const at::Tensor queries = seeded_normal({12, 8, 64}, 7).to(test::device());
  const CachedHeads exact{
      keys, values, at::arange(head.length, at::kInt).to(test::device()), {&head, 1}, {RowType::float32, 64}};
  const at::Tensor expected = attention_to(exact, queries);
  const double usual = relative_error(attention_to(sealed_from(keys, values, queries, head, type), queries), expected);

  // Neither change alters the exact weights.
  const at::Tensor outliers = (at::arange(64) % 20 == 3).to(test::device(), at::kFloat);
  const at::Tensor stretch = 1 + 49 * outliers;
  const CachedHeads hard =
      sealed_from((keys + 30 * outliers) * stretch, values + 16 * outliers, queries / stretch, head, type);
  CHECK(relative_error(attention_to(hard, queries / stretch) - 16 * outliers, expected) < 1.1 * usual);
}

TEST_CASE("a calibrated part of equal rows, or for queries of zeros, gives its value") {
  const int64_t tokens = GENERATE(1, 3);
  const Segment head{0, GENERATE(1, 20)};
  const at::Tensor row = (GENERATE(0, 5) * seeded_normal({24}, 8)).to(test::device());
  const at::Tensor queries = (GENERATE(0, 1) * seeded_normal({tokens, 2, 24}, 9)).to(test::device());
  const at::Tensor rows = row.expand({head.length, -1});
  const at::Tensor got = attention_to(sealed_from(rows, rows, queries, head, RowType::int2), queries);
  CHECK(relative_error(got, row.expand_as(got)) < 0x1p-8);
}

TEST_CASE("a NaN in a calibrated key, value or calibration shows in attention") {
  const Segment head{0, 300};
  const at::Tensor rows = seeded_normal({head.length, 16}, 10);
  for (const int64_t tokens : {1, 3}) {
    const at::Tensor queries = seeded_normal({tokens, 2, 16}, 11);
    const CachedHeads good = sealed_from(rows, rows, queries, head, RowType::int3);
    std::vector<CachedHeads> bad(5, good);
    const at::Tensor bad_row = encode_rows(at::full({16}, NAN), good.format);
    bad[0].keys = at::select_scatter(good.keys, bad_row, 0, 290);
    bad[1].values = at::select_scatter(good.values, bad_row, 0, 290);
    for (int64_t term = 0; term < 3; ++term) {
      bad[2 + term].calibration = good.calibration.clone();
      bad[2 + term].calibration[0][term][4] = NAN;
    }
    for_each_implementation([&] {
      for (const CachedHeads& part : bad)
        CHECK(attention_to(on_test_device(part), queries.to(test::device())).isnan().any(2).all().item<bool>());
    });
  }
}

TEST_CASE("CPU kernels read nothing beyond the last calibrated row") {
  const Segment head{0, 11};
  for (const RowType type : calibrated_types) {
    for (const int64_t dim : awkward_dims) {
      const at::Tensor rows = seeded_normal({head.length, dim}, 12);
      const at::Tensor queries = seeded_normal({2, 3, dim}, 13);
      const CachedHeads roomy = sealed_from(rows, rows, queries, head, type);
      CachedHeads tight = roomy;
      tight.keys = before_unreadable_page(roomy.keys);
      tight.values = before_unreadable_page(roomy.values);
      tight.calibration = before_unreadable_page(roomy.calibration.view(at::kByte)).view(at::kBFloat16);
      for_each_implementation([&] {
        for (const at::Tensor& some : {queries.slice(0, 1), queries})
          CHECK(attention_to(tight, some).equal(attention_to(roomy, some)));
      });
    }
  }
}

TEST_CASE("fronts refuse a calibration or a value format that is malformed, or that they do not serve") {
  const Segment head{0, 4};
  const at::Tensor queries = seeded_normal({1, 1, 16}, 14);
  const at::Tensor rows = seeded_normal({head.length, 16}, 15);
  const CachedHeads good = sealed_from(rows, rows, queries, head, RowType::int4);
  for (const at::Tensor& calibration :
       {good.calibration.to(at::kFloat), good.calibration[0], good.calibration.slice(1, 1),
        good.calibration.repeat({2, 1, 1}), good.calibration.mT().contiguous().mT()}) {
    CachedHeads bad = good;
    bad.calibration = calibration;
    CHECK_REFUSED(attention_to(bad, queries), "a bfloat16 calibration of [the part's heads, 3, dim]");
  }
  CachedHeads mixed = good;
  mixed.calibration.reset();
  mixed.value_format = RowFormat{RowType::int4, 12};
  CHECK_REFUSED(attention_to(mixed, queries), "values have dim 12, but its keys have 16");
  mixed.value_format = RowFormat{RowType::int2, 16};
  CHECK_REFUSED(attention_to(mixed, queries), "of the cache's format");
  mixed.values = encode_rows(rows, *mixed.value_format);

  const auto check_only_sealed = [&](const CachedHeads& part, const char* message) {
    CHECK_REFUSED(attention(queries, std::array{AttentionSequence{part}}, {}), message);
    CHECK_REFUSED(append(part, queries, queries, 4), message);
    CHECK_REFUSED(received_attention(queries, 3, part, {}), message);
    CHECK_REFUSED(peak_attention(queries, 3, part, {}), message);
  };
  check_only_sealed(good, "only a sealed part in attention() can have a calibration");
  check_only_sealed(mixed, "only a sealed part in attention() can have values in another format");
  CachedHeads uncalibrated = good;
  uncalibrated.calibration.reset();
  check_only_sealed(uncalibrated, "only a sealed part in attention() can be quantized");
}
