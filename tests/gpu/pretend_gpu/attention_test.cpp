#include <kvpress/ops/attention.hpp>
#include <kvpress/ops/kernels.hpp>
#include <kvpress/ops/rows.hpp>

#include "pretend_gpu/pretend_gpu.hpp"
#include "support/models.hpp"

using namespace kvpress;
using namespace kvpress::test;
using pretend_gpu::Counts;
using pretend_gpu::take_counts;

namespace {

const std::string flash = "aten::_flash_attention_forward";
const std::string own_kernel = "attend_share";

Counts counts_of_question(const Model& model, Session session, int64_t tokens) {
  take_counts();
  model.forward(session, random_tokens(tokens, 1), Phase::question, Logits::none);
  return take_counts();
}

constexpr std::array<ops::Segment, 2> heads_of_a_part{{{0, 60}, {60, 60}}};

ops::CachedHeads part_on_gpu(RowType type, int64_t first_position) {
  const RowFormat format{type, 32};
  const auto rows = [&] { return ops::encode_rows(at::randn({120, format.dim}), format).to(device()); };
  const at::Tensor positions = at::arange(first_position, first_position + 60, at::kInt).repeat({2});
  return {rows(), rows(), positions.to(device()), heads_of_a_part, format, /*consecutive=*/true};
}

/// Of one call for `forks` sequences, each with a bfloat16 open part of its own.
Counts counts_of_forks(std::span<const ops::CachedHeads> sealed, int64_t forks, int64_t tokens, int64_t window = 0) {
  std::vector<ops::AttentionSequence> batch;
  for (int64_t i = 0; i < forks; ++i) batch.push_back({part_on_gpu(RowType::bfloat16, 60), tokens, sealed});
  const at::Tensor queries = at::randn({forks * tokens, 4, 32}).to(device(), at::kBFloat16);
  take_counts();
  ops::attention(queries, batch, {.sliding_window = window});
  Counts counts = take_counts();
  CHECK(pretend_gpu::total(counts.syncs) == 0);
  return counts;
}

}  // namespace

TEST_CASE("a question over heads of unequal length is two fused calls a layer at most, with no copy of the cache") {
  const auto [type, tokens, kernel] =
      GENERATE(table<at::ScalarType, int64_t, std::string>({{at::kBFloat16, 20, flash},
                                                            {at::kHalf, 16, flash},
                                                            {at::kBFloat16, 5, own_kernel},
                                                            {at::kFloat, 20, own_kernel}}));
  CAPTURE(type, tokens);
  const Model& model = tiny("qwen3", type).model();
  const Session context = prefilled(model, make_press("adakv(knorm, compression_ratio=0.25)"), 1000);
  const KeptTokens kept = context.kept();
  REQUIRE(kept[0][0].size() != kept[0][1].size());

  Counts counts = counts_of_question(model, context.fork(), tokens);
  // Without logits, the last of the 3 layers does not attend. Flash attention takes the context and the tail in turn.
  const int calls = kernel == flash ? 4 : 2;
  CHECK(counts.launches[kernel] == calls);
  CHECK(counts.launches[flash] + counts.launches[own_kernel] == calls);
  CHECK(counts.attention_shapes == 0);
  CHECK(pretend_gpu::total(counts.syncs) == 1);
  const int64_t bytes_of_a_head = context.stats().bytes / context.stats().heads / 2;
  CHECK(counts.largest_allocation < bytes_of_a_head / 2);
}

TEST_CASE("no press, window, chunk or cache type makes attention shapes for cuDNN to plan") {
  const ops::KernelScope scope(GENERATE(ops::Kernels::automatic, ops::Kernels::reference));
  const char* const family = GENERATE("qwen3", "mistral", "gemma3_text");
  const Model& model = tiny(family, at::kBFloat16).model();
  for (const auto& [spec, chunk, cache] :
       std::vector<std::tuple<std::string, int64_t, RowType>>{{"adakv(knorm)", 40, RowType::bfloat16},
                                                              {"kvzip", 0, RowType::bfloat16},
                                                              {"adakv(knorm)", 0, RowType::int8}}) {
    CAPTURE(family, spec, ops::active_kernels());
    take_counts();
    continued(model, prefilled(model, active_press(spec), 130, {cache}, chunk), 3);
    // The twin has one, for the first tokens.
    CHECK(take_counts().attention_shapes <= (ops::active_kernels() == ops::Kernels::reference ? 1 : 0));
  }
}

TEST_CASE("flash attention takes a sliding window only while no entry within it can be gone") {
  const Model& model = tiny("mistral", at::kBFloat16).model();  // Its window has 96 positions.
  const auto uses_flash = [&](Session session) {
    return !counts_of_question(model, std::move(session), 20).launches.contains(own_kernel);
  };
  const auto in_tail = [](const Model& reader, const AnyPress& press, int64_t tokens) {
    Session session(reader.info(), press);
    reader.forward(session, random_tokens(tokens), Phase::context, Logits::none);
    return session;
  };
  CHECK(uses_flash(in_tail(model, {}, 200)));
  CHECK_FALSE(uses_flash(prefilled(model, {}, 200)));  // Its window cuts into a sealed part.
  CHECK(uses_flash(prefilled(model, active_press("knorm"), 76)));
  CHECK_FALSE(uses_flash(in_tail(model, active_press("knorm"), 77)));
  CHECK_FALSE(uses_flash(in_tail(model, make_press("dms(knorm, threshold=0, sliding_window_size=4)"), 200)));
  CHECK_FALSE(uses_flash(in_tail(model, active_press("merging(knorm)"), 200)));

  const auto reloaded = [](const Session& session) {
    const TemporaryFolder folder;
    session.save(folder / "cache");
    return Session::load(folder / "cache", session.model(), [](const std::string&) { return AnyPress(); });
  };
  CHECK_FALSE(uses_flash(reloaded(in_tail(model, active_press("knorm", 0.8), 200))));
  const Model& hybrid = tiny("gemma3_text", at::kBFloat16).model();  // No press acts on its sliding layers.
  CHECK(counts_of_question(hybrid, reloaded(in_tail(hybrid, active_press("knorm"), 200)), 20).launches[flash] == 2);
}

TEST_CASE("a decoding step over sealed parts of any floating types is two launches for the batch") {
  std::array sealed{part_on_gpu(RowType::bfloat16, 0), part_on_gpu(RowType::float16, 0),
                    part_on_gpu(RowType::float32, 0)};
  sealed[1].bias = at::ones({120}).to(device());
  CHECK(counts_of_forks(sealed, 6, 1).launches == pretend_gpu::Tally{{own_kernel, 1}, {"merge_shares", 1}});

  const ops::KernelScope twins(ops::Kernels::reference);
  CHECK(counts_of_forks(sealed, 2, 3, 50).attention_shapes == 0);
}

TEST_CASE("a decoding step reads parts of every quantized format where they lie") {
  std::array sealed{part_on_gpu(RowType::int4, 0), part_on_gpu(RowType::int8, 0), part_on_gpu(RowType::int3, 0)};
  sealed[2].value_format = RowFormat{RowType::int2, 32};
  sealed[2].values = part_on_gpu(RowType::int2, 0).values;
  sealed[2].calibration = at::ones({2, 3, 32}).to(device(), at::kBFloat16);
  sealed[2].bias = at::ones({120}).to(device());
  CHECK(counts_of_forks(sealed, 3, 1).launches == pretend_gpu::Tally{{own_kernel, 1}, {"merge_shares", 1}});
}

TEST_CASE("tokens that are too many for one table take several, and give the twin's result") {
  constexpr int64_t heads = 130;
  constexpr int64_t tokens = 65;
  std::vector<ops::Segment> segments;
  for (int64_t h = 0; h < heads; ++h) segments.push_back({h * tokens, tokens});
  const at::Tensor rows = at::randn({heads * tokens, 4}).to(device());
  const ops::CachedHeads open{
      rows, rows, at::arange(heads * tokens, at::kInt).to(device()), segments, {RowType::float32, 4}};
  const std::array batch{ops::AttentionSequence{open, tokens}};
  const at::Tensor queries = at::randn({tokens, heads, 4}).to(device());
  take_counts();
  const at::Tensor got = ops::attention(queries, batch, {0.2, /*sliding_window=*/2});
  CHECK(take_counts().launches[own_kernel] == 2);
  const ops::KernelScope twins(ops::Kernels::reference);
  CHECK(max_difference(got.cpu(), ops::attention(queries, batch, {0.2, 2}).cpu()) < 1e-5);
}

TEST_CASE("many tokens take two calls of flash attention, unless a window reaches a sealed part") {
  std::array sealed{part_on_gpu(RowType::bfloat16, 0), part_on_gpu(RowType::int8, 0)};
  const auto calls = [&](int64_t forks, int64_t tokens, int64_t window) {
    Counts counts = counts_of_forks(sealed, forks, tokens, window);
    return std::pair{counts.flash_calls, counts.launches[own_kernel]};
  };
  using Calls = std::pair<int64_t, int64_t>;
  CHECK(calls(1, 16, 0) == Calls{2, 0});
  CHECK(calls(3, 5, 0) == Calls{0, 1});
  CHECK(calls(4, 4, 0) == Calls{2, 0});
  CHECK(calls(16, 1, 0) == Calls{0, 1});
  CHECK(calls(1, 20, 70) == Calls{0, 1});
  CHECK(calls(1, 30, 10) == Calls{1, 1});  // Only the first 10 tokens can see anything sealed.
  sealed[0].bias = at::ones({120}).to(device());
  CHECK(calls(1, 16, 0) == Calls{2, 0});
}

TEST_CASE("the flash calls grow neither with the sequences that share a context nor with its parts") {
  const auto [forks, parts] = GENERATE(table<int64_t, size_t>({{1, 1}, {9, 1}, {1, 30}, {9, 30}}));
  std::vector<ops::CachedHeads> sealed;
  while (sealed.size() < parts)
    sealed.push_back(part_on_gpu(sealed.size() % 2 == 0 ? RowType::bfloat16 : RowType::int4, 0));
  Counts counts = counts_of_forks(sealed, forks, 16);
  CHECK(counts.flash_calls == 2);
  CHECK(counts.launches["unpack_tile"] == (forks > 1 ? 1 : 0) + (parts > 1 ? 1 : 0));
  CHECK(pretend_gpu::total(counts.launches) <= 6);
}

TEST_CASE("sequences find their context wherever they stand in a batch") {
  const std::array contexts{part_on_gpu(RowType::int4, 0), part_on_gpu(RowType::bfloat16, 0)};
  std::vector<ops::AttentionSequence> batch;
  for (const int64_t i : {0, 1, 2, 3, 4, 5, 6, 7})
    batch.push_back({part_on_gpu(RowType::bfloat16, 60), i % 3 == 2 ? 1 : 6 + i, {&contexts[i % 2], 1}});
  const at::Tensor queries = at::randn({59, 4, 32}).to(device(), at::kBFloat16);
  take_counts();
  const at::Tensor got = ops::attention(queries, batch, {0.3});
  Counts counts = take_counts();
  CHECK((counts.flash_calls == 4 && counts.launches[own_kernel] == 1 && counts.syncs.empty()));
  const ops::KernelScope twins(ops::Kernels::reference);
  CHECK(relative_error(got.cpu(), ops::attention(queries.to(at::kFloat), batch, {0.3}).cpu()) < 0x1p-7);
}

TEST_CASE("a question on another document after the same preamble does not multiply the copies of the first") {
  const std::array<ops::Segment, 2> heads{{{0, 2100}, {2100, 2100}}};
  const auto long_part = [&] {
    const at::Tensor rows = at::randn({4200, 32}).to(device(), at::kBFloat16);
    return ops::CachedHeads{rows, rows, at::arange(4200, at::kInt).to(device()), heads, {RowType::bfloat16, 32}};
  };
  const ops::CachedHeads preamble = long_part();
  const std::array<std::array<ops::CachedHeads, 2>, 2> documents{{{preamble, long_part()}, {preamble, long_part()}}};
  const int outlier = GENERATE(0, 3, 6);
  std::vector<ops::AttentionSequence> batch;
  for (int i = 0; i < 7; ++i) batch.push_back({part_on_gpu(RowType::bfloat16, 4200), 16, documents[i == outlier]});
  const at::Tensor queries = at::randn({112, 4, 32}).to(device(), at::kBFloat16);
  take_counts();
  ops::attention(queries, batch, {0.3});
  const Counts counts = take_counts();
  CHECK(counts.flash_calls == 4);
  CHECK(counts.largest_allocation <= 2 * static_cast<int64_t>(preamble.keys.nbytes()));
}

TEST_CASE("a short question cuts long heads into several tasks, wherever they lie") {
  const std::array<ops::Segment, 2> heads{{{0, 5000}, {5000, 3000}}};
  const at::Tensor rows = at::randn({8000, 32}).to(device(), at::kBFloat16);
  const ops::CachedHeads part{rows, rows, at::arange(8000, at::kInt).to(device()), heads, {RowType::bfloat16, 32}};
  const ops::AttentionSequence sequence =
      GENERATE(true, false) ? ops::AttentionSequence{part, 16}
                            : ops::AttentionSequence{part_on_gpu(RowType::bfloat16, 8000), 16, {&part, 1}};
  const at::Tensor queries = at::randn({16, 4, 32}).to(device(), at::kBFloat16);
  take_counts();
  ops::attention(queries, {&sequence, 1}, {0.3});
  const Counts counts = take_counts();
  CHECK((counts.flash_calls == 2 && !counts.launches.contains("unpack_tile")));
  CHECK(counts.largest_allocation == 4 * static_cast<int64_t>(queries.nbytes()));  // A copy of them for each split
}

TEST_CASE("a bias keeps all its bits in flash attention, at any scale, and the lowest float hides an entry") {
  const auto [type, scale] = GENERATE(
      table<at::ScalarType, double>({{at::kBFloat16, 0.3}, {at::kHalf, 0.3}, {at::kHalf, 1e-4}, {at::kBFloat16, 3}}));
  CAPTURE(type, scale);
  std::array sealed{part_on_gpu(RowType::int4, 0), part_on_gpu(RowType::float32, 0)};
  ops::CachedHeads open = part_on_gpu(ops::row_type(type), 60);
  const at::Tensor queries = (at::randn({16, 4, 32}) * 0.3 / scale).to(device(), type);
  const auto with_biases = [&](float of_all, float of_last_part, size_t parts) {
    open.bias = sealed[0].bias = at::full({120}, of_all).to(device());
    sealed[1].bias = at::full({120}, of_last_part).to(device());
    const ops::AttentionSequence sequence{open, 16, std::span(sealed).first(parts)};
    return ops::attention(queries, {&sequence, 1}, {scale}).cpu();
  };
  const double allowed = type == at::kHalf ? 0x1p-9 : 0x1p-7;
  CHECK(relative_error(with_biases(1000.25F, 1001.5F, 2), with_biases(0, 1.25F, 2)) < allowed);
  CHECK(relative_error(with_biases(0, std::numeric_limits<float>::lowest(), 2), with_biases(0, 0, 1)) < allowed);
}
