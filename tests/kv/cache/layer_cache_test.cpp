// Random histories of a layer's cache, beside a plain model of what it must hold.
#include "cache/layer_cache.hpp"

#include <ATen/CPUGeneratorImpl.h>

#include <bit>
#include <list>
#include <random>

#include "support/models.hpp"

using namespace kvpress;
using namespace kvpress::test;
using kvpress::detail::ByteMeter;
using kvpress::detail::CachePart;
using kvpress::detail::Hold;
using kvpress::detail::LayerCache;

namespace {

constexpr int64_t heads = 3;
constexpr int64_t dim = 32;

struct Entry {
  std::vector<float> numbers;  ///< The key, and then the value
  float mark = 0;              ///< In a column
  bool is_rounded = false;

  bool operator==(const Entry&) const = default;
};

using Head = std::map<int64_t, Entry>;  ///< By position

/// It knows no parts, planes or slack.
struct PlainCache {
  std::array<Head, heads> entries;
  std::vector<std::optional<Hold>> holds;  ///< For each token; none while a press can see it

  int64_t tokens() const { return std::ssize(holds); }

  std::vector<int64_t> open_positions(int64_t head) const {
    std::vector<int64_t> open;
    for (const auto& [position, entry] : entries[head]) {
      if (!holds[position]) open.push_back(position);
    }
    return open;
  }
};

std::vector<float> numbers_of(const at::Tensor& row) {
  return {row.const_data_ptr<float>(), row.const_data_ptr<float>() + row.numel()};
}

/// Adds the part's entries to `held`. Returns the first of its promises that it breaks, if any.
std::string read_part(const CachePart& part, std::array<Head, heads>& held) {
  const std::vector<int64_t> lengths = part.lengths();
  const auto plain = [&](size_t plane) { return part.decode(plane, part.packed(plane), lengths); };
  const at::Tensor rows = at::cat({plain(CachePart::keys), plain(CachePart::values)}, 1).cpu();
  const at::Tensor positions = part.packed(CachePart::positions).cpu();
  const size_t column = part.find_column("mark");
  const at::Tensor marks = column != 0 ? part.packed(column).cpu() : at::zeros(positions.sizes());
  const auto* row = rows.const_data_ptr<float>();
  const auto* mark = marks.const_data_ptr<float>();
  const auto* position = positions.const_data_ptr<int32_t>();
  const auto& range = part.coverage();
  for (int64_t head = 0; head < heads; ++head) {
    if (lengths[head] < range.unbroken_tail) return "a head is shorter than the unbroken tail";
    for (int64_t i = 0; i < lengths[head]; ++i, ++position, row += 2 * dim) {
      const int64_t from_end = lengths[head] - i;
      if (*position < range.first || *position >= range.end) return "a position is not covered";
      if (i > 0 && *position <= position[-1]) return "positions do not rise";
      if ((range.consecutive || from_end <= range.unbroken_tail) && *position != range.end - from_end)
        return "there is a gap where none is promised";
      if (!held[head].emplace(*position, Entry{{row, row + 2 * dim}, *mark++, part.calibration() != nullptr}).second)
        return "an entry is held twice";
    }
  }
  return "";
}

/// A cache and its model, to which the same is done.
class Twin {
 public:
  explicit Twin(std::mt19937& random) : random_(random) {}

  void become_fork_of(const Twin& source) {
    cache.borrow(source.cache);
    cache.copy_tail();
    plain = source.plain;
  }

  int64_t draw(int64_t least, int64_t most) { return least + static_cast<int64_t>(random_() % (most - least + 1)); }

  void append(int64_t tokens) {
    const at::Tensor rows = at::randn({tokens, heads, 2 * dim}, at::detail::createCPUGenerator(random_()), at::kFloat);
    const at::Tensor there = rows.to(device());
    cache.tail().append(there.narrow(2, 0, dim), there.narrow(2, dim, dim), plain.tokens());
    for (int64_t token = 0; token < tokens; ++token) {
      for (int64_t head = 0; head < heads; ++head)
        plain.entries[head][plain.tokens()] = {numbers_of(rows[token][head])};
      plain.holds.emplace_back();
    }
  }

  void seal(Hold hold) {
    const Hold least = std::min(hold, Hold::pressed);
    cache.raise_holds(least);
    cache.seal(hold);
    for (std::optional<Hold>& own : plain.holds) own = own ? std::max(*own, least) : hold;
  }

  void add_protected_span() {
    seal(Hold::pressed);
    append(draw(1, 20));
    seal(Hold::fixed);
  }

  void reopen(Hold firmest) {
    cache.reopen(firmest, draw(0, 3));
    for (std::optional<Hold>& own : plain.holds) {
      if (own && *own <= firmest) own.reset();
    }
  }

  void keep_by_mask() {
    const int64_t share = draw(0, 10);
    std::vector<uint8_t> mask;
    for (int64_t head = 0; head < heads; ++head) {
      for (const int64_t position : plain.open_positions(head)) {
        mask.push_back(draw(0, 5) < share ? 1 : 0);
        if (mask.back() == 0) plain.entries[head].erase(position);
      }
    }
    cache.thaw().keep(at::tensor(mask).to(device(), at::kBool));
    cache.refreeze();
  }

  /// The outcome stays pending, unless there are rounded entries.
  void keep_best() {
    std::vector<float> scores;
    std::vector<ops::Quota> quotas;
    for (int64_t head = 0; head < heads; ++head) {
      std::vector<std::pair<float, int64_t>> ranked;
      for (const int64_t position : plain.open_positions(head))
        ranked.emplace_back(scores.emplace_back(static_cast<float>(draw(0, 30))), position);
      quotas.push_back({.best = draw(std::ssize(ranked) / 2, std::ssize(ranked))});
      std::ranges::sort(ranked, std::greater());
      for (const auto& [score, position] : std::span(ranked).subspan(quotas.back().best))
        plain.entries[head].erase(position);
    }
    if (scores.empty()) return;
    CachePart& tail = cache.thaw();
    tail.keep({at::tensor(scores).to(device()), tail.segments(), quotas}, "NaN");
    cache.refreeze();
  }

  void evict_near_the_end() {
    const int64_t depth = std::min(draw(1, 8), cache.tail().coverage().unbroken_tail);
    if (depth == 0) return;
    const int64_t judged = draw(1, depth);
    std::vector<float> scores;
    for (int64_t head = 0; head < heads; ++head) {
      for (int64_t i = 0; i < judged; ++i) {
        if (scores.emplace_back(static_cast<float>(draw(0, 1))) == 0)
          plain.entries[head].erase(cache.tail().coverage().end - depth + i);
      }
    }
    cache.tail().evict_tail(depth, ops::masked_key_indices(at::tensor(scores).view({heads, -1}).to(device()), 0.5),
                            "NaN");
  }

  void mark() {
    std::vector<float> marks;
    for (int64_t head = 0; head < heads; ++head) {
      for (const int64_t position : plain.open_positions(head))
        plain.entries[head][position].mark = marks.emplace_back(static_cast<float>(draw(1, 1000)));
    }
    CachePart& tail = cache.thaw();
    tail.write_packed(tail.column("mark"), at::tensor(marks));
    cache.refreeze();
  }

  void slide_window() {
    const int64_t first = plain.tokens() - draw(40, 200);
    if (first <= 0) return;
    cache.drop_sealed_before(first);
    if (cache.tail().coverage().first < first) cache.tail().drop_before(first);
    for (Head& head : plain.entries) head.erase(head.begin(), head.lower_bound(first));
  }

  /// The model cannot know the rounded numbers. It takes them once, if they are close, and they must then stay.
  /// Returns how many entries were rounded.
  int64_t round() {
    const int64_t first = cache.progress().until;
    const int64_t end = plain.tokens() - draw(0, 9);
    if (end <= first) return 0;
    cache.round({first, end, draw(0, 1) == 0 ? end : 1 << 20, {RowType::int8, dim}, {RowType::int8, dim}, &rope_});
    const std::array<Head, heads> held = read();
    int64_t rounded = 0;
    float worst = 0;
    for (int64_t head = 0; head < heads; ++head) {
      for (auto& [position, entry] : plain.entries[head]) {
        if (position < first || position >= cache.progress().until || plain.holds[position] == Hold::fixed) continue;
        const std::vector<float>& numbers = held[head].at(position).numbers;
        for (int64_t i = 0; i < 2 * dim; ++i) worst = std::max(worst, std::abs(numbers[i] - entry.numbers[i]));
        entry = {numbers, entry.mark, true};
        ++rounded;
      }
    }
    REQUIRE(worst < 0.2);
    return rounded;
  }

  void check() {
    const std::array<Head, heads> held = read();
    int64_t entries = 0;
    for (int64_t head = 0; head < heads; ++head) {
      CAPTURE(head);
      REQUIRE(held[head].size() == plain.entries[head].size());
      REQUIRE(std::ranges::equal(held[head], plain.entries[head], agree));
      REQUIRE(cache.open_length(head) == std::ssize(plain.open_positions(head)));
      entries += std::ssize(held[head]);
    }
    REQUIRE(cache.entries() == entries);

    int64_t allocated = 0;
    for (const CachePart* const part : cache.parts()) {
      for (const at::Tensor& plane : part->planes()) allocated += static_cast<int64_t>(plane.nbytes());
    }
    for (const auto& calibration : cache.calibrations()) allocated += static_cast<int64_t>(calibration->nbytes());
    REQUIRE(cache.bytes() == allocated);
  }

  ByteMeter meter{[this] { return cache.bytes(); }};
  LayerCache cache{heads, {RowType::float32, dim}, device(), meter};
  PlainCache plain;

 private:
  /// Decoding a rounded row is a matrix product, whose last bits depend on the rows beside it.
  static bool agree(const Head::value_type& got, const Head::value_type& wanted) {
    const float tolerance = wanted.second.is_rounded ? 1e-5F : 0;
    const auto is_close = [&](float a, float b) { return std::abs(a - b) <= tolerance; };
    return got.first == wanted.first && got.second.mark == wanted.second.mark &&
           got.second.is_rounded == wanted.second.is_rounded &&
           std::ranges::equal(got.second.numbers, wanted.second.numbers, is_close);
  }

  std::array<Head, heads> read() const {
    std::array<Head, heads> held;
    for (const CachePart* const part : cache.parts()) REQUIRE_THAT(read_part(*part, held), Catch::Matchers::IsEmpty());
    return held;
  }

  std::mt19937& random_;
  Rope rope_ = Rope::standard(dim, 1e4);
};

/// Does one thing at random, as a session or a press might. Returns the entries that it rounded.
int64_t act(Twin& twin, bool rounds) {
  const int64_t action = twin.draw(0, 19);
  CAPTURE(action);
  if (action < 6) twin.append(action < 3 ? 1 : twin.draw(2, 45));
  if (action == 6 || action == 7) twin.seal(action == 6 ? Hold::open : Hold::pressed);
  if (action == 8) twin.add_protected_span();
  if (action == 9 || action == 10) twin.reopen(action == 9 ? Hold::open : Hold::pressed);
  if (action == 11) twin.keep_by_mask();
  if (action == 12) twin.keep_best();
  if (action == 13 || action == 14) twin.evict_near_the_end();
  if (action == 15) twin.mark();
  if (action == 16) twin.slide_window();
  return action > 16 && rounds ? twin.round() : 0;
}

}  // namespace

TEST_CASE("through any history, a cache and its forks hold what a plain model does") {
  const bool rounds = GENERATE(false, true);
  const int seed = GENERATE(range(0, is_pretend_gpu() ? 1 : 8));
  std::mt19937 random(seed);
  std::list<Twin> twins;
  twins.emplace_back(random).append(40);
  int64_t rounded = 0;
  for (int step = 0; step < 150; ++step) {
    CAPTURE(rounds, seed, step);
    Twin& twin = *std::next(twins.begin(), static_cast<int64_t>(random() % twins.size()));
    if (step % 50 == 49) twins.emplace_back(random).become_fork_of(twin);
    rounded += act(twin, rounds);
    // Reading settles a pending edit, which the next action should sometimes meet.
    if (random() % 2 == 0) twin.check();
  }
  for (Twin& twin : twins) twin.check();
  CHECK((rounded > 0) == rounds);
}

TEST_CASE("the meter hears of all that a cache takes, and a tail wastes little") {
  const int seed = GENERATE(range(0, is_pretend_gpu() ? 1 : 6));
  std::mt19937 random(seed);
  Twin twin(random);
  for (int step = 0; step < 150; ++step) {
    CAPTURE(seed, step);
    twin.meter.set_peak(twin.cache.bytes());
    act(twin, seed % 2 == 1);
    const CachePart& tail = twin.cache.tail();
    const int64_t entries = tail.entries();
    REQUIRE(twin.cache.bytes() <= twin.meter.peak());
    REQUIRE(tail.bytes() <= (entries * 115 / 100 + 64 * heads) * tail.row_bytes());
  }
}

TEST_CASE("at its limit a cache refuses more, and still holds what it had") {
  const int seed = GENERATE(range(0, 4));
  CAPTURE(seed);
  std::mt19937 random(seed);
  Twin twin(random);
  const int64_t limit = twin.draw(100'000, 300'000);
  twin.meter.set_limit(limit);
  const auto fill = [&] {
    for (int span = 0; span < 1000; ++span) {
      twin.append(twin.draw(1, 30));
      if (twin.draw(0, 2) == 0) twin.seal(Hold::pressed);
    }
  };
  CHECK_THROWS_AS(fill(), OverCacheLimit);
  CHECK(twin.meter.peak() <= limit);
  CHECK(twin.cache.bytes() > limit / 3);
  twin.check();
}

TEST_CASE("many short spans make few parts, which a fork shares") {
  std::mt19937 random(GENERATE(0, 1));
  Twin twin(random);
  for (int span = 0; span < 100; ++span) {
    twin.append(twin.draw(1, 18));
    twin.seal(Hold::pressed);
    REQUIRE(twin.cache.sealed().size() <= std::bit_width(twin.plain.holds.size() / 32 + 1));
  }
  twin.check();
  Twin fork(random);
  fork.become_fork_of(twin);
  CHECK(fork.cache.inherited_bytes() == twin.cache.bytes());
  CHECK(fork.cache.sealed()
            .front()
            .rows.plane(CachePart::keys)
            .is_same(twin.cache.sealed().front().rows.plane(CachePart::keys)));
}
