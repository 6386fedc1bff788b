// Compiled once for each Highway target, hence the toggling guard.
#if defined(KVPRESS_PANELS_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef KVPRESS_PANELS_INL
#undef KVPRESS_PANELS_INL
#else
#define KVPRESS_PANELS_INL
#endif

#include <map>
#include <tuple>
#include <vector>

#include "ops/cpu/kernels/calibrated-inl.hpp"
#include "ops/cpu/kernels/tile-inl.hpp"
#include "ops/cpu/kernels/visibility.hpp"

// A cache's keys and values, packed for the products of tile-inl.hpp.
HWY_BEFORE_NAMESPACE();
namespace kvpress::ops::cpu::HWY_NAMESPACE {

/// One head of one part: its keys as panels, and its values as panels of channels. Keys are counted from the part's
/// start, wherever the packing begins, so what another sequence needs of the same part changes no bit.
struct PackedPart {
  const HeadPart* source;
  int64_t begin;  ///< The first key that is packed: a multiple of panel_width.
  int64_t end = round_up(source->keys.count, panel_width);
  bool paired = can_pair(source->keys.format) && can_pair(source->values.format) && source->calibration == nullptr;
  int64_t words = paired ? source->keys.format.dim / 2 : source->keys.format.dim;  ///< Of a key
  float* keys = nullptr;
  float* values = nullptr;

  int64_t key_words(int64_t count) const { return paired ? count / 2 : count; }
  float* key_panel(int64_t key) const { return keys + (key - begin) * words; }
  float* value_panel(int64_t channel, int64_t key) const {
    return values + key_words(end - begin) * channel + key_words(key - begin) * panel_width;
  }

  /// Scores of a tile of queries against the keys in `range`, whose bounds are multiples of panel_width.
  void score(const float* queries, int64_t rows, Visible range, float* scores, int64_t stride) const {
    for (int64_t key = range.begin; key < range.end; key += panel_width) {
      multiply({queries, words, rows, key_panel(key), words, scores + key - range.begin, stride}, paired);
    }
  }

  /// Fills the panels of the panel_width entries from `first_key` on. `scratch` is [panel_width, dim].
  void pack(int64_t first_key, float* scratch) const {
    const int64_t count = std::min(panel_width, source->keys.count - first_key);
    pack_columns(readable(source->keys.part(first_key, count), scratch), paired, key_panel(first_key));
    if (values != nullptr) pack_values(readable(source->values.part(first_key, count), scratch), first_key);
  }

  /// `rows`, or their copy as floats in `scratch` if they are quantized.
  static Rows readable(const Rows& rows, float* scratch) {
    if (!rows.format.quantized()) return rows;
    widen(rows, scratch);
    return {reinterpret_cast<const std::byte*>(scratch), rows.count, {RowType::float32, rows.format.dim}};
  }

  void pack_values(const Rows rows, int64_t first_key) const {
    const int64_t dim = rows.format.dim;
    const int64_t row_bytes = rows.format.bytes();
    const bool in_pairs = paired;  // Vector stores may alias any member.
    const int64_t panel_words = key_words(panel_width);
    with_float_reader(rows.format, [&](auto read) HWY_ATTR {
      for (int64_t channel = 0; channel < round_up(dim, panel_width); channel += lanes) {
        const auto value = [&](int64_t key) KVPRESS_INLINE {
          if (key >= rows.count || channel >= dim) return hn::Zero(du);
          return hn::BitCast(du, read(rows.data + key * row_bytes, channel, dim - channel));
        };
        float* const panel = value_panel(channel / panel_width * panel_width, first_key) + channel % panel_width;
        for (int64_t word = 0; word < panel_words; ++word) {
          const auto bits = in_pairs ? hn::Or(hn::ShiftRight<16>(value(2 * word)), value(2 * word + 1)) : value(word);
          hn::Store(hn::BitCast(df, bits), df, panel + word * panel_width);
        }
      }
    });
  }
};

/// The parts of all a job's heads, packed. A sealed part that several sequences share is packed once.
class PackedHeads {
 public:
  /// first_needed(head, part) is the first entry of a part that any of the head's queries sees.
  PackedHeads(const AttentionJob& job, bool with_values, const auto& first_needed)
      : dim(job.heads[0].open().keys.format.dim), padded_dim(round_up(dim, panel_width)) {
    list_parts(job, first_needed);
    allocate(with_values);
    pack(job.threads);
  }

  const PackedPart& part(int64_t head, int64_t index) const { return distinct_[uses_[first_use_[head] + index]]; }

  const int64_t dim;
  const int64_t padded_dim;

 private:
  /// All that a part's panels depend on.
  static auto identity(const HeadPart& part) {
    const auto of = [](const Rows& rows) { return std::tuple(rows.data, rows.count, rows.format.type); };
    return std::tuple(of(part.keys), of(part.values), part.calibration == nullptr);
  }

  void list_parts(const AttentionJob& job, const auto& first_needed) {
    std::map<decltype(identity(job.heads[0].open())), size_t> sealed;
    for (const HeadJob& head : job.heads) {
      first_use_.push_back(std::ssize(uses_));
      for (const HeadPart& own : head.parts) {
        const int64_t begin = first_needed(head, own) / panel_width * panel_width;
        size_t index = distinct_.size();
        if (&own != &head.open()) index = sealed.try_emplace(identity(own), index).first->second;
        if (index == distinct_.size()) distinct_.push_back({&own, begin});
        distinct_[index].begin = std::min(distinct_[index].begin, begin);
        uses_.push_back(index);
      }
    }
  }

  void allocate(bool with_values) {
    const auto key_floats = [](const PackedPart& own) { return (own.end - own.begin) * own.words; };
    const auto value_floats = [&](const PackedPart& own) {
      return with_values ? own.key_words(own.end - own.begin) * padded_dim : 0;
    };
    int64_t all_keys = 0;
    int64_t all_values = 0;
    for (const PackedPart& own : distinct_) {
      all_keys += key_floats(own);
      all_values += value_floats(own);
    }
    keys_ = Floats(all_keys);
    values_ = Floats(all_values);
    float* next_keys = keys_.data();
    float* next_values = values_.data();
    for (PackedPart& own : distinct_) {
      own.keys = next_keys;
      own.values = with_values ? next_values : nullptr;
      next_keys += key_floats(own);
      next_values += value_floats(own);
    }
  }

  void pack(int threads) const {
    std::vector<int64_t> first_panels{0};
    for (const PackedPart& own : distinct_)
      first_panels.push_back(first_panels.back() + (own.end - own.begin) / panel_width);
    const int64_t scratch_size = panel_width * dim;
    const Floats scratch(threads * scratch_size);
    in_shares(first_panels.back(), threads, [&](int64_t begin, int64_t end, int thread) HWY_ATTR {
      for (int64_t panel = begin; panel < end; ++panel) {
        const int64_t index = std::ranges::upper_bound(first_panels, panel) - first_panels.begin() - 1;
        distinct_[index].pack(distinct_[index].begin + (panel - first_panels[index]) * panel_width,
                              scratch.data() + thread * scratch_size);
      }
    });
  }

  std::vector<PackedPart> distinct_;
  std::vector<size_t> uses_;        ///< For each part of each head, its place in distinct_
  std::vector<int64_t> first_use_;  ///< For each head
  Floats keys_;
  Floats values_;
};

}  // namespace kvpress::ops::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
