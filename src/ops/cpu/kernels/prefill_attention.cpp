#include <cmath>
#include <map>
#include <vector>

#include "ops/cpu/kernels/visibility.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/cpu/kernels/prefill_attention.cpp"
#include <hwy/foreach_target.h>

#include "ops/cpu/kernels/panels-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace kvpress::ops::cpu::HWY_NAMESPACE {
namespace {

/// A block of keys and values stays in the second-level cache while a task's tiles of queries pass over it.
constexpr int64_t block_keys = 512;
constexpr int64_t task_rows = 16 * tile_rows;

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
        head_index_(head),
        head_(job.heads[head]),
        first_row_(first_row),
        rows_(std::min(task_rows, head_.tokens * job.group - first_row)),
        queries_(scratch),
        sums_(scratch + task_rows * packed.padded_dim) {
    // Finite, so that a block with nothing visible adds 0.
    std::fill_n(peak_, rows_, std::numeric_limits<float>::lowest());
    std::fill_n(sums_, task_rows * packed.padded_dim, 0.0F);
  }

  void run() {
    for (int64_t p = 0; p < std::ssize(head_.parts); ++p) {
      const PackedPart& panels = packed_.part(head_index_, p);
      if (p == 0 || panels.paired != packed_.part(head_index_, p - 1).paired) load_queries(panels);
      attend_part(head_.parts[p], panels);
    }
    for (int64_t r = 0; r < rows_; ++r) {
      const auto [token, query] = std::div(first_row_ + r, job_.group);
      to_words(sums_ + r * packed_.padded_dim, packed_.dim, 1 / total_[r], false,
               head_.output + token * job_.output_stride + query * packed_.dim);
    }
  }

 private:
  /// As words of the kind that `panels` has.
  void load_queries(const PackedPart& panels) {
    for (int64_t r = 0; r < rows_; ++r) {
      const auto [token, query] = std::div(first_row_ + r, job_.group);
      to_words(head_.queries + token * job_.query_token_stride + query * job_.query_head_stride, packed_.dim,
               job_.scale * log2_e, panels.paired, queries_ + r * panels.words);
    }
  }

  void attend_part(const HeadPart& part, const PackedPart& panels) {
    for (int64_t r = 0; r < rows_; ++r)
      visible_[r] = visible_from_token(head_, part, (first_row_ + r) / job_.group, job_.sliding_window);
    const Visible all = covering_panels(visible_, rows_, {0, INT64_MAX});
    for (int64_t key = all.begin; key < all.end; key += block_keys) {
      for (int64_t first = 0; first < rows_; first += tile_rows) {
        const int64_t rows = std::min(tile_rows, rows_ - first);
        const Visible keys = covering_panels(visible_ + first, rows, {key, key + block_keys});
        if (keys.begin < keys.end) attend_tile(part, panels, first, rows, keys);
      }
    }
  }

  void attend_tile(const HeadPart& part, const PackedPart& panels, int64_t first, int64_t rows, Visible keys) {
    constexpr int64_t stride = block_keys + 16;  // Not a power of two, which would crowd a few cache sets.
    HWY_ALIGN float scores[tile_rows * stride];
    float carry[tile_rows] = {};
    const int64_t count = keys.end - keys.begin;
    panels.score(queries_ + first * panels.words, rows, keys, scores, stride);
    for (int64_t r = 0; r < rows; ++r) {
      float* const own = scores + r * stride;
      if (part.bias != nullptr) add_bias(own, part.bias + keys.begin, std::min(count, part.keys.count - keys.begin));
      hide_others(own, keys, visible_[first + r]);
      const float peak = std::max(peak_[first + r], highest(own, count));
      carry[r] = peak == peak_[first + r] ? 1 : std::exp2(peak_[first + r] - peak);
      peak_[first + r] = peak;
      total_[first + r] = total_[first + r] * carry[r] + exponentiate(own, count, peak);
      for (int64_t i = 0; panels.paired && i < count; i += 2 * lanes) {
        hn::Store(to_pairs(hn::Load(df, own + i), hn::Load(df, own + i + lanes)), df, own + i / 2);
      }
    }
    for (int64_t channel = 0; channel < packed_.padded_dim; channel += panel_width) {
      multiply({scores, stride, rows, panels.value_panel(channel, keys.begin), panels.key_words(count),
                sums_ + first * packed_.padded_dim + channel, packed_.padded_dim, carry},
               panels.paired);
    }
  }

  const AttentionJob& job_;
  const PackedHeads& packed_;
  int64_t head_index_;
  const HeadJob& head_;
  int64_t first_row_;
  int64_t rows_;
  float* queries_;
  float* sums_;
  Visible visible_[task_rows];  ///< In the part at hand
  float peak_[task_rows] = {};
  float total_[task_rows] = {};
};

void run_prefill_attention(const AttentionJob& job) {
  const PackedHeads packed(job, /*with_values=*/true, [&](const HeadJob& head, const HeadPart& part) {
    return visible_from_token(head, part, 0, job.sliding_window).begin;
  });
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
  const PackedHeads packed(job, /*with_values=*/false, [&](const HeadJob& /*head*/, const HeadPart& part) {
    return visible_from_position(part, first_position, job.sliding_window).begin;
  });
  int64_t stride = 0;
  for (const HeadJob& head : job.heads) stride = std::max(stride, round_up(head.open().keys.count, panel_width) + 16);
  const int64_t scratch_size = tile_rows * (stride + packed.padded_dim);
  const Floats scratch(job.threads * scratch_size);
  in_turns(std::ssize(job.heads) * job.group, job.threads, [&](int64_t task, int thread) HWY_ATTR {
    const auto [index, query] = std::div(task, job.group);
    const HeadJob& head = job.heads[index];
    const PackedPart& panels = packed.part(index, 0);
    float* const scores = scratch.data() + thread * scratch_size;
    float* const queries = scores + tile_rows * stride;
    float* const output = head.output + query * job.output_stride;
    std::fill_n(output, head.open().keys.count, 0.0F);
    for (int64_t first = 0; first < head.tokens; first += tile_rows) {
      const int64_t rows = std::min(tile_rows, head.tokens - first);
      Visible visible[tile_rows];
      for (int64_t r = 0; r < rows; ++r) {
        to_words(head.queries + (first + r) * job.query_token_stride + query * job.query_head_stride, packed.dim,
                 job.scale * log2_e, panels.paired, queries + r * panels.words);
        visible[r] = visible_from_position(head.open(), first_position + first + r, job.sliding_window);
      }
      const Visible keys = covering_panels(visible, rows, {0, INT64_MAX});
      const int64_t count = keys.end - keys.begin;
      panels.score(queries, rows, keys, scores, stride);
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
