#include <cmath>
#include <vector>

#include "ops/cpu/kernels/visibility.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/cpu/kernels/prefill_attention.cpp"
#include <hwy/foreach_target.h>

#include "ops/cpu/kernels/tile-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace kvpress::ops::cpu::HWY_NAMESPACE {
namespace {

/// A block of keys and values stays in the second-level cache while a task's tiles of queries pass over it.
constexpr int64_t block_keys = 512;
constexpr int64_t task_rows = 16 * tile_rows;

/// All heads' keys as panels, and their values as panels of channels if wanted.
class PackedHeads {
 public:
  PackedHeads(const AttentionJob& job, bool with_values)
      : format(job.heads[0].keys.format),
        paired(can_pair(format)),
        words(paired ? format.dim / 2 : format.dim),
        padded_dim(round_up(format.dim, panel_width)),
        starts_(padded_starts(job)),
        keys_(starts_.back() * words),
        values_(with_values ? key_words(starts_.back()) * padded_dim : 0) {
    in_shares(starts_.back() / panel_width, job.threads, [&](int64_t begin, int64_t end, int) HWY_ATTR {
      for (int64_t row = begin * panel_width; row < end * panel_width; row += panel_width) {
        const int64_t head = std::ranges::upper_bound(starts_, row) - starts_.begin() - 1;
        const int64_t key = row - starts_[head];
        const int64_t count = std::min(panel_width, job.heads[head].keys.count - key);
        pack_columns(job.heads[head].keys.part(key, count), paired, key_panel(head, key));
        if (with_values) pack_values(job.heads[head].values.part(key, count), head, key);
      }
    });
  }

  int64_t key_words(int64_t keys) const { return paired ? keys / 2 : keys; }
  float* key_panel(int64_t head, int64_t key) const { return keys_.data() + (starts_[head] + key) * words; }
  float* value_panel(int64_t head, int64_t channel, int64_t key) const {
    return values_.data() + key_words(starts_[head]) * padded_dim +
           key_words(starts_[head + 1] - starts_[head]) * channel + key_words(key) * panel_width;
  }

  /// Scores of a tile of queries against the keys [begin, end), both multiples of panel_width.
  void score(const float* queries, int64_t rows, int64_t head, Visible keys, float* scores, int64_t stride) const {
    for (int64_t key = keys.begin; key < keys.end; key += panel_width) {
      multiply({queries, words, rows, key_panel(head, key), words, scores + key - keys.begin, stride}, paired);
    }
  }

  const RowFormat format;
  const bool paired;
  const int64_t words;
  const int64_t padded_dim;

 private:
  static std::vector<int64_t> padded_starts(const AttentionJob& job) {
    std::vector<int64_t> starts{0};
    for (const HeadJob& head : job.heads) starts.push_back(starts.back() + round_up(head.keys.count, panel_width));
    return starts;
  }

  void pack_values(const Rows& values, int64_t head, int64_t first_key) const {
    with_reader(format, [&](auto read) HWY_ATTR {
      for (int64_t channel = 0; channel < padded_dim; channel += lanes) {
        const auto value = [&](int64_t key) KVPRESS_INLINE {
          if (key >= values.count || channel >= format.dim) return hn::Zero(du);
          return hn::BitCast(du, read(values.part(key, 1).data, channel, format.dim - channel));
        };
        float* const panel = value_panel(head, channel / panel_width * panel_width, first_key) + channel % panel_width;
        for (int64_t word = 0; word < key_words(panel_width); ++word) {
          const auto bits = paired ? hn::Or(hn::ShiftRight<16>(value(2 * word)), value(2 * word + 1)) : value(word);
          hn::Store(hn::BitCast(df, bits), df, panel + word * panel_width);
        }
      }
    });
  }

  std::vector<int64_t> starts_;
  Floats keys_;
  Floats values_;
};

/// The whole panels that cover what a tile's rows see within `limits`.
Visible covering_panels(const Visible* visible, int64_t rows, Visible limits) {
  return {std::max(limits.begin, visible[0].begin / panel_width * panel_width),
          std::min(limits.end, round_up(visible[rows - 1].end, panel_width))};
}

void hide_others(float* scores, Visible keys, Visible visible) {
  const int64_t size = keys.end - keys.begin;
  std::fill(scores, scores + std::clamp<int64_t>(visible.begin - keys.begin, 0, size), minus_infinity);
  std::fill(scores + std::clamp<int64_t>(visible.end - keys.begin, 0, size), scores + size, minus_infinity);
}

/// Flash attention for up to task_rows queries of one head. Row r is query r % group of token r / group.
class QueryBlock {
 public:
  static int64_t scratch_size(const PackedHeads& packed) { return 2 * task_rows * packed.padded_dim; }

  QueryBlock(const AttentionJob& job, const PackedHeads& packed, int64_t head, int64_t first_row, float* scratch)
      : job_(job),
        packed_(packed),
        head_(head),
        first_row_(first_row),
        rows_(std::min(task_rows, job.heads[head].tokens * job.group - first_row)),
        queries_(scratch),
        sums_(scratch + task_rows * packed.padded_dim) {
    const HeadJob& own = job.heads[head];
    for (int64_t r = 0; r < rows_; ++r) {
      const auto [token, query] = std::div(first_row + r, job.group);
      to_words(own.queries + token * job.query_token_stride + query * job.query_head_stride, packed.format.dim,
               job.scale * log2_e, packed.paired, queries_ + r * packed.words);
      visible_[r] = visible_from_token(own, token, job.sliding_window);
      peak_[r] = std::numeric_limits<float>::lowest();  // Finite, so that a block with nothing visible adds 0.
    }
    std::fill_n(sums_, task_rows * packed.padded_dim, 0.0F);
  }

  void run() {
    const Visible all = covering_panels(visible_, rows_, {0, INT64_MAX});
    for (int64_t key = all.begin; key < all.end; key += block_keys) {
      for (int64_t first = 0; first < rows_; first += tile_rows) {
        const int64_t rows = std::min(tile_rows, rows_ - first);
        const Visible keys = covering_panels(visible_ + first, rows, {key, key + block_keys});
        if (keys.begin < keys.end) attend(first, rows, keys);
      }
    }
    const int64_t dim = packed_.format.dim;
    for (int64_t r = 0; r < rows_; ++r) {
      const auto [token, query] = std::div(first_row_ + r, job_.group);
      to_words(sums_ + r * packed_.padded_dim, dim, 1 / total_[r], false,
               job_.heads[head_].output + token * job_.output_stride + query * dim);
    }
  }

 private:
  void attend(int64_t first, int64_t rows, Visible keys) {
    constexpr int64_t stride = block_keys + 16;  // Not a power of two, which would crowd a few cache sets.
    HWY_ALIGN float scores[tile_rows * stride];
    float carry[tile_rows] = {};
    const int64_t count = keys.end - keys.begin;
    packed_.score(queries_ + first * packed_.words, rows, head_, keys, scores, stride);
    for (int64_t r = 0; r < rows; ++r) {
      float* const own = scores + r * stride;
      hide_others(own, keys, visible_[first + r]);
      const float peak = std::max(peak_[first + r], highest(own, count));
      carry[r] = peak == peak_[first + r] ? 1 : std::exp2(peak_[first + r] - peak);
      peak_[first + r] = peak;
      total_[first + r] = total_[first + r] * carry[r] + exponentiate(own, count, peak);
      for (int64_t i = 0; packed_.paired && i < count; i += 2 * lanes) {
        hn::Store(to_pairs(hn::Load(df, own + i), hn::Load(df, own + i + lanes)), df, own + i / 2);
      }
    }
    for (int64_t channel = 0; channel < packed_.padded_dim; channel += panel_width) {
      multiply({scores, stride, rows, packed_.value_panel(head_, channel, keys.begin), packed_.key_words(count),
                sums_ + first * packed_.padded_dim + channel, packed_.padded_dim, carry},
               packed_.paired);
    }
  }

  const AttentionJob& job_;
  const PackedHeads& packed_;
  int64_t head_;
  int64_t first_row_;
  int64_t rows_;
  float* queries_;
  float* sums_;
  Visible visible_[task_rows];
  float peak_[task_rows] = {};
  float total_[task_rows] = {};
};

void run_prefill_attention(const AttentionJob& job) {
  const PackedHeads packed(job, true);
  std::vector<std::pair<int64_t, int64_t>> tasks;
  for (int64_t head = 0; head < std::ssize(job.heads); ++head) {
    // Late queries see the most. Taken in turn with early ones, any run of tasks is about as much work as another.
    const int64_t blocks = ceil_div(job.heads[head].tokens * job.group, task_rows);
    for (int64_t i = 0; i < blocks; ++i)
      tasks.emplace_back(head, (i % 2 == 0 ? blocks - 1 - i / 2 : i / 2) * task_rows);
  }
  const int64_t scratch_size = QueryBlock::scratch_size(packed);
  const Floats scratch(job.threads * scratch_size);
  in_turns(std::ssize(tasks), job.threads, [&](int64_t task, int thread) HWY_ATTR {
    QueryBlock(job, packed, tasks[task].first, tasks[task].second, scratch.data() + thread * scratch_size).run();
  });
}

/// NaN stays NaN, which hn::Max does not promise.
Vector higher(Vector so_far, Vector weights) {
  return hn::IfThenElse(hn::Or(hn::Gt(weights, so_far), hn::IsNaN(weights)), weights, so_far);
}

void run_received_attention(const AttentionJob& job, int64_t first_position, bool peak) {
  const PackedHeads packed(job, false);
  int64_t stride = 0;
  for (const HeadJob& head : job.heads) stride = std::max(stride, round_up(head.keys.count, panel_width) + 16);
  const int64_t scratch_size = tile_rows * (stride + packed.padded_dim);
  const Floats scratch(job.threads * scratch_size);
  in_turns(std::ssize(job.heads) * job.group, job.threads, [&](int64_t task, int thread) HWY_ATTR {
    const auto [index, query] = std::div(task, job.group);
    const HeadJob& head = job.heads[index];
    float* const scores = scratch.data() + thread * scratch_size;
    float* const queries = scores + tile_rows * stride;
    float* const output = head.output + query * job.output_stride;
    std::fill_n(output, head.keys.count, 0.0F);
    for (int64_t first = 0; first < head.tokens; first += tile_rows) {
      const int64_t rows = std::min(tile_rows, head.tokens - first);
      Visible visible[tile_rows];
      for (int64_t r = 0; r < rows; ++r) {
        to_words(head.queries + (first + r) * job.query_token_stride + query * job.query_head_stride, packed.format.dim,
                 job.scale * log2_e, packed.paired, queries + r * packed.words);
        visible[r] = visible_from_position(head, first_position + first + r, job.sliding_window);
      }
      const Visible keys = covering_panels(visible, rows, {0, INT64_MAX});
      const int64_t count = keys.end - keys.begin;
      packed.score(queries, rows, index, keys, scores, stride);
      for (int64_t r = 0; r < rows; ++r) {
        if (visible[r].begin == visible[r].end) continue;
        float* const own = scores + r * stride;
        hide_others(own, keys, visible[r]);
        const Vector share = hn::Set(df, 1 / exponentiate(own, count, highest(own, count)));
        float* const sums = output + keys.begin;
        for_vectors(visible[r].end - keys.begin, [&](int64_t i, int64_t size) KVPRESS_INLINE {
          const Vector powers = hn::Load(df, own + i);
          const Vector so_far = load(df, sums + i, size);
          store(peak ? higher(so_far, hn::Mul(powers, share)) : hn::MulAdd(powers, share, so_far), df, sums + i, size);
        });
      }
    }
  });
}

}  // namespace
}  // namespace kvpress::ops::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace kvpress::ops::cpu {

HWY_EXPORT(run_prefill_attention);
HWY_EXPORT(run_received_attention);

void prefill_attention(const AttentionJob& job) { HWY_DYNAMIC_DISPATCH(run_prefill_attention)(job); }

void received_attention(const AttentionJob& job, int64_t first_position, bool peak) {
  HWY_DYNAMIC_DISPATCH(run_received_attention)(job, first_position, peak);
}

}  // namespace kvpress::ops::cpu
#endif
