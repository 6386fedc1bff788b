#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/cpu/kernels/linear.cpp"
#include <hwy/foreach_target.h>

#include "ops/cpu/kernels/finish-inl.hpp"
#include "ops/cpu/kernels/stream-inl.hpp"
#include "ops/cpu/kernels/tile-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace kvpress::ops::cpu::HWY_NAMESPACE {
namespace {

/// Up to here, packing the weights would cost more than it saves.
constexpr int64_t max_streamed_tokens = 16;
/// The panels that a thread works on stay in its second-level cache.
constexpr int64_t panel_group_bytes = int64_t{320} << 10;

/// Some columns of the output, from one product or from a gated pair.
struct Block {
  const Product* products;
  int64_t first_row;
  int64_t columns;
  int64_t first_column;

  Rows rows(int64_t product) const { return products[product].weight.part(first_row, columns); }
};

/// The job's output cut into blocks.
class Layout {
 public:
  Layout(const LinearJob& job, int64_t width) : job_(job), width_(width) {
    for (const Product& product : outputs()) {
      blocks_ += ceil_div(product.weight.count, width);
      columns_ += product.weight.count;
    }
  }

  int64_t blocks() const { return blocks_; }
  int64_t products_per_block() const { return job_.gate == Gate::none ? 1 : 2; }

  Block block(int64_t index) const {
    const Product* product = job_.products.data();
    int64_t column = 0;
    for (; index * width_ >= product->weight.count; ++product) {
      index -= ceil_div(product->weight.count, width_);
      column += product->weight.count;
    }
    return {product, index * width_, std::min(width_, product->weight.count - index * width_), column + index * width_};
  }

  /// Applies bias and gate to `sums`, which has [products_per_block, width] for each token, and writes them to the
  /// output.
  void finish(const Block& block, int64_t first_token, int64_t tokens, const float* sums, int64_t stride) const {
    for (int64_t token = 0; token < tokens; ++token, sums += stride) {
      finish_rows(job_, block.products, {sums, width_, block.first_row, block.columns},
                  job_.output + (first_token + token) * columns_ + block.first_column);
    }
  }

 private:
  std::span<const Product> outputs() const { return job_.gate == Gate::none ? job_.products : job_.products.first(1); }

  const LinearJob& job_;
  int64_t width_;
  int64_t blocks_ = 0;
  int64_t columns_ = 0;
};

void streamed_linear(const LinearJob& job) {
  // Each stream takes a part of the blocks. A gated pair takes two streams, whose sums then lie side by side.
  const Layout layout(job, lanes);
  const int64_t products = layout.products_per_block();
  const int64_t rounds = ceil_div(layout.blocks() * products, streams);
  in_turns(rounds, job.threads, [&](int64_t round, int) HWY_ATTR {
    const auto index_of = [&](int64_t stream) { return stream / products * rounds + round; };
    Block blocks[streams];
    Streams rows{.prefetch_bytes = 1536};
    for (int s = 0; s < streams; ++s) {
      blocks[s] = layout.block(index_of(s) < layout.blocks() ? index_of(s) : round);
      rows.blocks[s] = blocks[s].rows(s % products);
    }
    constexpr int64_t stride = streams * lanes;
    HWY_ALIGN float sums[max_streamed_tokens * stride];
    with_float_reader(rows.blocks[0].format,
                      [&](auto read) HWY_ATTR { dot_rows(read, rows, job.input, job.tokens, sums, stride); });
    for (int64_t s = 0; s < streams && index_of(s) < layout.blocks(); s += products)
      layout.finish(blocks[s], 0, job.tokens, sums + s * lanes, stride);
  });
}

void tiled_linear(const LinearJob& job) {
  const Layout layout(job, panel_width);
  const bool paired = can_pair(job.products[0].weight.format);
  const int64_t dim = job.products[0].weight.format.dim;
  const int64_t words = paired ? dim / 2 : dim;
  const Floats pairs(paired ? job.tokens * words : 0);
  if (paired) {
    in_shares(job.tokens, job.threads, [&](int64_t begin, int64_t end, int) HWY_ATTR {
      to_words(job.input + begin * dim, (end - begin) * dim, 1, true, pairs.data() + begin * words);
    });
  }
  const float* const input = paired ? pairs.data() : job.input;

  const int64_t products = layout.products_per_block();
  const int64_t panel_size = words * panel_width;
  const int64_t group = std::max<int64_t>(1, panel_group_bytes / (4 * products * panel_size));
  const int64_t tiles = ceil_div(job.tokens, tile_rows);
  const Floats packed(job.threads * group * products * panel_size);
  // The work is blocks × tiles, taken group by group. A share may begin and end inside a group.
  in_shares(layout.blocks() * tiles, job.threads, [&](int64_t begin, int64_t end, int thread) HWY_ATTR {
    float* const panels = packed.data() + thread * group * products * panel_size;
    HWY_ALIGN float sums[tile_rows * 2 * panel_width];
    for (int64_t first = 0; first < layout.blocks(); first += group) {
      const int64_t blocks = std::min(group, layout.blocks() - first);
      const auto tile_at = [&](int64_t work) { return std::clamp<int64_t>((work - first * tiles) / blocks, 0, tiles); };
      if (tile_at(begin) == tile_at(end)) continue;
      for (int64_t panel = 0; panel < blocks * products; ++panel) {
        pack_columns(layout.block(first + panel / products).rows(panel % products), paired,
                     panels + panel * panel_size);
      }
      for (int64_t token = tile_at(begin) * tile_rows; token < tile_at(end) * tile_rows; token += tile_rows) {
        const int64_t rows = std::min(tile_rows, job.tokens - token);
        for (int64_t block = 0; block < blocks; ++block) {
          for (int64_t product = 0; product < products; ++product) {
            multiply({input + token * words, words, rows, panels + (block * products + product) * panel_size, words,
                      sums + product * panel_width, products * panel_width},
                     paired);
          }
          layout.finish(layout.block(first + block), token, rows, sums, products * panel_width);
        }
      }
    }
  });
}

void run_linear(const LinearJob& job) { job.tokens <= max_streamed_tokens ? streamed_linear(job) : tiled_linear(job); }

}  // namespace
}  // namespace kvpress::ops::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace kvpress::ops::cpu {

HWY_EXPORT(run_linear);

void linear(const LinearJob& job) { HWY_DYNAMIC_DISPATCH(run_linear)(job); }

}  // namespace kvpress::ops::cpu
#endif
