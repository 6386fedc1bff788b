#include <optional>

#include "ops/cpu/packed/code_block.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/cpu/packed/packed_linear.cpp"
#include <hwy/foreach_target.h>

#include "ops/cpu/kernels/finish-inl.hpp"
#include "ops/cpu/packed/multiply-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace kvpress::ops::cpu::HWY_NAMESPACE {
namespace {

using PackedJob = LinearJobOf<PackedProduct>;

/// Up to here, memory is the limit, so rounding the inputs to bfloat16 would gain nothing.
constexpr int64_t most_unpaired_tokens = 16;
/// The inputs that pass over the weights together stay in the second-level cache.
constexpr int64_t chunk_bytes = int64_t{384} << 10;
constexpr int64_t least_chunk_tokens = 96;
constexpr int64_t streaming_lookahead_bytes = 2048;

/// Some of a job's tokens, in each form that one of its weights needs.
class TokenChunk {
 public:
  explicit TokenChunk(const PackedJob& job) : job_(job), columns_(job.products[0].weight.columns) {
    const int64_t element_bytes = layout_of(job.products[0].weight.type).is_quantized() ? 1 : 4;
    const int64_t most = std::max(least_chunk_tokens, chunk_bytes / element_bytes / columns_);
    capacity_ = round_up(ceil_div(job.tokens, ceil_div(job.tokens, most)), most_tile_tokens);
    for (const PackedProduct& product : job.products) {
      if (layout_of(product.weight.type).is_quantized()) {
        if (!bytes_) bytes_.emplace(capacity_, columns_);
      } else if (is_paired(product.weight.type)) {
        if (!pairs_) pairs_.emplace(capacity_, columns_);
      } else if (!floats_) {
        floats_.emplace(capacity_, columns_);
      }
    }
  }

  int64_t first() const { return first_; }
  int64_t tokens() const { return tokens_; }

  /// Goes on to the next tokens, if there are any.
  bool advance() {
    first_ += tokens_;
    tokens_ = std::min(capacity_, job_.tokens - first_);
    if (tokens_ == 0) return false;
    const float* const input = job_.input + first_ * columns_;
    if (bytes_) bytes_->fill(input, tokens_, job_.threads);
    if (pairs_) pairs_->fill(input, tokens_, job_.threads);
    if (floats_) floats_->fill(input, tokens_, job_.threads);
    return true;
  }

  /// For the tile that starts at `token` of this chunk.
  HWY_NOINLINE void multiply(WeightType weight_type, const Pass& task, int64_t token) const {
    with_weight_type(weight_type, [&](auto constant) HWY_ATTR {
      constexpr WeightType type = decltype(constant)::value;
      if constexpr (layout_of(type).is_quantized()) {
        multiply_tokens<type>(task, bytes_->tile(token), tokens_ - token);
      } else if (!is_paired(type)) {
        multiply_tokens<type>(task, floats_->tile(token), tokens_ - token);
      } else if constexpr (has_pair_dot_product && type == WeightType::bfloat16) {
        multiply_tokens<type>(task, pairs_->tile(token), tokens_ - token);
      }
    });
  }

 private:
  bool is_paired(WeightType type) const {
    return has_pair_dot_product && type == WeightType::bfloat16 && job_.tokens > most_unpaired_tokens;
  }

  const PackedJob& job_;
  int64_t columns_;
  int64_t capacity_ = 0;
  int64_t first_ = 0;
  int64_t tokens_ = 0;
  std::optional<Tiles<ByteBlock>> bytes_;
  std::optional<Tiles<PairBlock>> pairs_;
  std::optional<Tiles<FloatBlock>> floats_;
};

/// Up to task_panels panels of one product, or the same panels of a gated pair.
struct Task {
  const PackedProduct* products = nullptr;
  int64_t first_column = 0;  ///< Of the product in the output
  int64_t first_panel = 0;
  int64_t panel_stride = 0;
  int64_t count = 0;

  /// Those beyond `count` repeat the last one.
  int64_t panel(int64_t index) const { return first_panel + std::min(index, count - 1) * panel_stride; }
};

/// Each thread has an equal share of every product's panels. It cuts that into task_panels runs, and a task takes the
/// next panel of each.
class Tasks {
 public:
  explicit Tasks(const PackedJob& job)
      : outputs_(job.gate == Gate::none ? job.products : job.products.first(1)), shares_(job.threads) {
    for (const PackedProduct& product : outputs_) {
      per_share_ += rounds(product);
      columns_ += product.weight.rows;
    }
  }

  int64_t count() const { return shares_ * per_share_; }
  int64_t columns() const { return columns_; }

  Task operator[](int64_t index) const {
    const int64_t share = index / per_share_;
    int64_t round = index % per_share_;
    Task task{.products = outputs_.data()};
    for (; round >= rounds(*task.products); ++task.products) {
      round -= rounds(*task.products);
      task.first_column += task.products->weight.rows;
    }
    const int64_t panels = task.products->weight.count();
    task.first_panel = panels * share / shares_ + round;
    task.panel_stride = rounds(*task.products);
    task.count = ceil_div(std::max<int64_t>(panels * (share + 1) / shares_ - task.first_panel, 0), task.panel_stride);
    return task;
  }

 private:
  int64_t rounds(const PackedProduct& product) const { return ceil_div(product.weight.count(), shares_ * task_panels); }

  std::span<const PackedProduct> outputs_;
  int64_t shares_;
  int64_t per_share_ = 0;
  int64_t columns_ = 0;
};

/// A single tile reads a little ahead of itself. Several share out the fetching of the next task's panels, so that
/// memory is never idle while they compute.
Lookahead lookahead_for(const Panels& weight, int64_t tile, int64_t tiles) {
  const WeightLayout layout = layout_of(weight.type);
  const int64_t block_bytes = layout.span_bytes() / layout.blocks();
  if (tiles == 1) return {streaming_lookahead_bytes, block_bytes};
  return {weight.panel_bytes() + weight.panel_bytes() * tile / tiles, ceil_div(block_bytes, tiles)};
}

void run_task(const PackedJob& job, const TokenChunk& chunk, const Task& task, int64_t output_columns) {
  constexpr int64_t product_size = most_tile_tokens * task_width;
  HWY_ALIGN float sums[2 * product_size];
  const int64_t tiles = ceil_div(chunk.tokens(), most_tile_tokens);
  for (int64_t tile = 0; tile < tiles; ++tile) {
    const int64_t first = tile * most_tile_tokens;
    const int64_t tokens = std::min(most_tile_tokens, chunk.tokens() - first);
    float* const outputs = job.output + (chunk.first() + first) * output_columns + task.first_column;
    // The results are scattered, and another core may hold their lines.
    for (int64_t token = 0; token < tokens; ++token) {
      for (int64_t i = 0; i < task.count; ++i)
        hwy::Prefetch(outputs + token * output_columns + task.panel(i) * panel_rows);
    }
    for (int64_t product = 0; product < (job.gate == Gate::none ? 1 : 2); ++product) {
      const Panels& weight = task.products[product].weight;
      const std::byte* panels[task_panels];
      for (int64_t i = 0; i < task_panels; ++i) panels[i] = weight.panel(task.panel(i));
      const Pass pass{.panels = panels,
                      .count = task.count,
                      .spans = layout_of(weight.type).spans(weight.columns),
                      .lookahead = lookahead_for(weight, tile, tiles),
                      .output = sums + product * product_size};
      chunk.multiply(weight.type, pass, first);
    }
    for (int64_t token = 0; token < tokens; ++token) {
      for (int64_t i = 0; i < task.count; ++i) {
        const int64_t row = task.panel(i) * panel_rows;
        const RowSums rows{.sums = sums + token * task_width + i * panel_rows,
                           .stride = product_size,
                           .first_row = row,
                           .count = std::min(panel_rows, task.products->weight.rows - row)};
        finish_rows(job, task.products, rows, outputs + token * output_columns + row);
      }
    }
  }
}

void run_packed_linear(const PackedJob& job) {
  if (job.tokens == 0) return;
  const Tasks tasks(job);
  for (TokenChunk chunk(job); chunk.advance();) {
    in_turns(tasks.count(), job.threads, [&](int64_t index, int) HWY_ATTR {
      const Task task = tasks[index];
      if (task.count > 0) run_task(job, chunk, task, tasks.columns());
    });
  }
}

}  // namespace
}  // namespace kvpress::ops::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace kvpress::ops::cpu {

HWY_EXPORT(run_packed_linear);

void packed_linear(const LinearJobOf<PackedProduct>& job) { HWY_DYNAMIC_DISPATCH(run_packed_linear)(job); }

}  // namespace kvpress::ops::cpu
#endif
