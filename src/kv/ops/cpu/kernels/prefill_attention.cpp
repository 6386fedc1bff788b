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

/// For each of task_rows queries: the weighted values so far, the highest score, and the sum of weights relative to it.
struct RunningSoftmax {
  RunningSoftmax(float* storage, int64_t padded_dim) : sums(storage) {
    // Finite, so that a block with nothing visible adds 0.
    std::fill_n(peak, task_rows, std::numeric_limits<float>::lowest());
    std::fill_n(sums, task_rows * padded_dim, 0.0F);
  }

  float* sums;  ///< [task_rows, padded_dim]
  float peak[task_rows] = {};
  float total[task_rows] = {};
};

/// Flash attention for up to task_rows queries of one head. Row r is query r % group of token r / group.
class QueryBlock {
 public:
  static int64_t scratch_size(const PackedHeads& packed) { return 3 * task_rows * packed.padded_dim; }

  QueryBlock(const AttentionJob& job, const PackedHeads& packed, int64_t head, int64_t first_row, float* scratch)
      : job_(job),
        packed_(packed),
        head_index_(head),
        head_(job.heads[head]),
        first_row_(first_row),
        rows_(std::min(task_rows, head_.tokens * job.group - first_row)),
        queries_(scratch),
        spare_sums_(scratch + 2 * task_rows * packed.padded_dim),
        all_(scratch + task_rows * packed.padded_dim, packed.padded_dim) {}

  void run() {
    for (int64_t p = 0; p < std::ssize(head_.parts); ++p) {
      const PackedPart& panels = packed_.part(head_index_, p);
      const bool loaded = p > 0 && head_.parts[p - 1].calibration == nullptr &&
                          panels.paired == packed_.part(head_index_, p - 1).paired;
      if (!loaded) load_queries(panels);
      if (head_.parts[p].calibration == nullptr) {
        attend_part(head_.parts[p], panels, all_);
      } else {
        attend_calibrated(head_.parts[p], panels);
      }
    }
    for (int64_t r = 0; r < rows_; ++r) {
      const auto [token, query] = std::div(first_row_ + r, job_.group);
      to_words(all_.sums + r * packed_.padded_dim, packed_.dim, 1 / all_.total[r], false,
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

  /// The part's stored values cannot be added to plain ones, so it has a softmax of its own, which is then merged.
  void attend_calibrated(const HeadPart& part, const PackedPart& panels) {
    const HeadCalibration calibration(part);
    float centre_logits[task_rows];
    for (int64_t r = 0; r < rows_; ++r) centre_logits[r] = calibration.to_stored_query(queries_ + r * panels.words);
    RunningSoftmax own(spare_sums_, packed_.padded_dim);
    attend_part(part, panels, own);
    for (int64_t r = 0; r < rows_; ++r) {
      float* const own_sum = own.sums + r * packed_.padded_dim;
      float* const sum = all_.sums + r * packed_.padded_dim;
      calibration.to_plain_sum(own_sum, own.total[r]);
      const float own_peak = own.peak[r] + centre_logits[r];
      const float peak = std::max(all_.peak[r], own_peak);
      const float carry = std::exp2(all_.peak[r] - peak);
      const float factor = std::exp2(own_peak - peak);
      all_.peak[r] = peak;
      all_.total[r] = carry * all_.total[r] + factor * own.total[r];
      for (int64_t i = 0; i < packed_.dim; ++i) sum[i] = carry * sum[i] + factor * own_sum[i];
    }
  }

  void attend_part(const HeadPart& part, const PackedPart& panels, RunningSoftmax& softmax) {
    for (int64_t r = 0; r < rows_; ++r)
      visible_[r] = visible_from_token(head_, part, (first_row_ + r) / job_.group, job_.sliding_window);
    const Visible all = covering_panels(visible_, rows_, {0, INT64_MAX});
    for (int64_t key = all.begin; key < all.end; key += block_keys) {
      for (int64_t first = 0; first < rows_; first += tile_rows) {
        const int64_t rows = std::min(tile_rows, rows_ - first);
        const Visible keys = covering_panels(visible_ + first, rows, {key, key + block_keys});
        if (keys.begin < keys.end) attend_tile(part, panels, first, rows, keys, softmax);
      }
    }
  }

  void attend_tile(const HeadPart& part, const PackedPart& panels, int64_t first, int64_t rows, Visible keys,
                   RunningSoftmax& softmax) {
    constexpr int64_t stride = block_keys + 16;  // Not a power of two, which would crowd a few cache sets.
    HWY_ALIGN float scores[tile_rows * stride];
    float carry[tile_rows] = {};
    const int64_t count = keys.end - keys.begin;
    panels.score(queries_ + first * panels.words, rows, keys, scores, stride);
    for (int64_t r = 0; r < rows; ++r) {
      float* const own = scores + r * stride;
      if (part.bias != nullptr) add_bias(own, part.bias + keys.begin, std::min(count, part.keys.count - keys.begin));
      hide_others(own, keys, visible_[first + r]);
      const float peak = std::max(softmax.peak[first + r], highest(own, count));
      carry[r] = peak == softmax.peak[first + r] ? 1 : std::exp2(softmax.peak[first + r] - peak);
      softmax.peak[first + r] = peak;
      softmax.total[first + r] = softmax.total[first + r] * carry[r] + exponentiate(own, count, peak);
      for (int64_t i = 0; panels.paired && i < count; i += 2 * lanes) {
        hn::Store(to_pairs(hn::Load(df, own + i), hn::Load(df, own + i + lanes)), df, own + i / 2);
      }
    }
    for (int64_t channel = 0; channel < packed_.padded_dim; channel += panel_width) {
      multiply({scores, stride, rows, panels.value_panel(channel, keys.begin), panels.key_words(count),
                softmax.sums + first * packed_.padded_dim + channel, packed_.padded_dim, carry},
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
  float* spare_sums_;
  RunningSoftmax all_;          ///< Of the parts so far
  Visible visible_[task_rows];  ///< In the part at hand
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
