#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/cpu/kernels/key_descent.cpp"
#include <hwy/foreach_target.h>

#include "ops/cpu/kernels/tile-inl.hpp"

// Queries lie across the lanes, a panel at a time, so that all sums over entries and channels are of whole vectors.
HWY_BEFORE_NAMESPACE();
namespace kvpress::ops::cpu::HWY_NAMESPACE {
namespace {

/// Floats in rows, which are zero at first. There is room for a whole last tile.
class Table {
 public:
  Table(int64_t rows, int64_t width) : floats_(round_up(rows, tile_rows) * width), width_(width) {
    std::fill_n(floats_.data(), round_up(rows, tile_rows) * width, 0.0F);
  }
  float* operator[](int64_t row) const { return floats_.data() + row * width_; }
  int64_t width() const { return width_; }

 private:
  Floats floats_;
  int64_t width_;
};

/// As to_pairs(), but each word has the same lane of both.
HWY_INLINE Vector zip_pairs(Vector first, Vector second) {
  const auto rounded = [](Vector x) KVPRESS_INLINE { return hn::Add(hn::BitCast(du, x), hn::Set(du, 0x8000)); };
  return hn::BitCast(df, hn::OrAnd(hn::ShiftRight<16>(rounded(first)), rounded(second), hn::Set(du, 0xFFFF0000)));
}

/// Adam's memory of some parameters.
struct Moments {
  Table mean;
  Table square;

  /// Returns the direction in which the parameters at that place should not go.
  HWY_INLINE Vector add(int64_t row, int64_t column, Vector gradient) const {
    const auto blend = [&](const Table& table, float decay, Vector now) KVPRESS_INLINE {
      const Vector blended = hn::MulAdd(hn::Load(df, table[row] + column), hn::Set(df, decay), now);
      hn::Store(blended, df, table[row] + column);
      return blended;
    };
    const Vector new_square = hn::MulAdd(hn::Mul(gradient, hn::Set(df, 1 - AdamStep::square_decay)), gradient,
                                         hn::Set(df, AdamStep::least_square));
    return hn::Div(blend(mean, AdamStep::mean_decay, hn::Mul(gradient, hn::Set(df, 1 - AdamStep::mean_decay))),
                   hn::Sqrt(blend(square, AdamStep::square_decay, new_square)));
  }
};

class Descent {
 public:
  explicit Descent(const DescentJob& job) : job_(job) {
    for (int64_t first = 0; first < queries_; first += panel_width) {
      const int64_t count = std::min(panel_width, queries_ - first);
      pack_columns(job.queries.part(first, count), paired_, query_columns_[first / panel_width]);
      pack_columns(job.output.part(first, count), false, output_columns_[first / panel_width]);
    }
    pack_query_rows();
    for (int64_t entry = 0; entry < entries_; ++entry)
      to_words(job.values + entry * dim_, dim_, 1, paired_, values_[entry]);
    const Table column(1, entries_ + 1);
    for (int64_t channel = 0; channel < dim_; ++channel) {
      for (int64_t entry = 0; entry < entries_; ++entry) column[0][entry] = job.values[entry * dim_ + channel];
      to_words(column[0], words_in(entries_) * (paired_ ? 2 : 1), 1, paired_, value_columns_[channel]);
    }
  }

  void run() {
    for (int64_t step = 0, first = 0; step < job_.steps;
         ++step, first = first + batch_ < queries_ ? first + batch_ : 0) {
      const int64_t count = round_up(std::min(batch_, queries_ - first), panel_width);
      for (int64_t offset = 0; offset < count; offset += panel_width) {
        attend(first + offset);
        differentiate(first + offset, offset);
      }
      move(first, count, AdamStep{step, job_.steps}.length());
    }
  }

 private:
  int64_t words_in(int64_t numbers) const { return paired_ ? ceil_div(numbers, 2) : numbers; }

  void pack_query_rows() {
    const FloatReader<hwy::bfloat16_t> read;
    for (int64_t word = 0; word < words_in(queries_); ++word) {
      for_vectors(dim_, [&](int64_t channel, int64_t count) KVPRESS_INLINE {
        const auto of = [&](int64_t query) KVPRESS_INLINE {
          return read(job_.queries.part(std::min(query, queries_ - 1), 1).data, channel, count);
        };
        hn::Store(paired_ ? zip_pairs(of(2 * word), of(2 * word + 1)) : of(word), df,
                  query_rows_[channel / panel_width] + word * panel_width + channel % panel_width);
      });
    }
  }

  /// `rows` of `left`, times `panel`.
  void multiply_into(const Table& product, const Table& left, int64_t rows, const float* panel, int64_t words) const {
    for (int64_t row = 0; row < rows; row += tile_rows)
      multiply({left[row], left.width(), std::min(tile_rows, rows - row), panel, words, product[row], panel_width},
               paired_);
  }

  /// The first `rows` of `table` as a panel.
  const float* as_panel(const Table& table, int64_t rows) const {
    if (!paired_) return table[0];
    for (int64_t word = 0; word < words_in(rows); ++word) {
      for (int64_t i = 0; i < panel_width; i += lanes) {
        const Vector second = 2 * word + 1 < rows ? hn::Load(df, table[2 * word + 1] + i) : hn::Zero(df);
        hn::Store(zip_pairs(hn::Load(df, table[2 * word] + i), second), df, zipped_[word] + i);
      }
    }
    return zipped_[0];
  }

  /// Zeros beyond the last query.
  HWY_INLINE Vector of_queries(const float* by_query, int64_t first) const {
    return first < queries_ ? load(df, by_query + first, queries_ - first) : hn::Zero(df);
  }

  /// Fills weights_, and sums_ with the values that they give, for the panel of queries from `first`.
  void attend(int64_t first) {
    multiply_into(weights_, moves_, entries_, query_columns_[first / panel_width], words_in(dim_));
    for (int64_t entry = 0; entry < entries_; ++entry) {
      const Vector bias = hn::Set(df, job_.bias[entry] * log2_e);
      for (int64_t i = 0; i < panel_width; i += lanes) {
        const Vector logit = hn::Add(hn::Load(df, weights_[entry] + i), bias);
        const Vector factor = power_of_two(hn::Min(logit, hn::Set(df, most_logit_move * log2_e)));
        hn::Store(hn::Mul(factor, of_queries(job_.weights + entry * queries_, first + i)), df, weights_[entry] + i);
      }
    }
    multiply_into(sums_, value_columns_, dim_, as_panel(weights_, entries_), words_in(entries_));
  }

  /// Turns one vector of sums_ into the gradient by them, and returns the part of that by the weights which all
  /// entries share.
  Vector differentiate_sums(int64_t first, int64_t i) const {
    const Vector emphasis = of_queries(job_.emphasis, first + i);
    const Vector elsewhere = of_queries(job_.elsewhere, first + i);
    Vector denominator = hn::Mul(elsewhere, emphasis);
    for (int64_t entry = 0; entry < entries_; ++entry)
      denominator = hn::Add(denominator, hn::Load(df, weights_[entry] + i));
    const Vector inverse = hn::Div(hn::Set(df, 1), hn::Max(denominator, hn::Set(df, least_denominator)));
    const Vector scale = hn::Mul(hn::Mul(emphasis, emphasis), inverse);
    const Vector gone = hn::Mul(hn::Mul(elsewhere, emphasis), inverse);
    Vector common = hn::Mul(hn::Mul(hn::Sub(gone, elsewhere), scale), hn::Mul(gone, hn::Set(df, job_.mass_weight)));
    const float* const wanted = output_columns_[first / panel_width];
    for (int64_t channel = 0; channel < dim_; ++channel) {
      const Vector output = hn::Mul(hn::Load(df, sums_[channel] + i), inverse);
      const Vector by_output = hn::Mul(hn::Sub(output, hn::Load(df, wanted + channel * panel_width + i)), scale);
      hn::Store(by_output, df, sums_[channel] + i);
      common = hn::MulAdd(output, by_output, common);
    }
    return common;
  }

  /// Puts the gradient by the panel's logits at `offset` among those of the batch.
  void differentiate(int64_t first, int64_t offset) {
    Vector common[tile_vectors];
    for (int64_t v = 0; v < tile_vectors; ++v) common[v] = differentiate_sums(first, v * lanes);
    multiply_into(product_, values_, entries_, as_panel(sums_, dim_), words_in(dim_));
    for (int64_t entry = 0; entry < entries_; ++entry) {
      Vector sum = hn::Zero(df);
      for (int64_t v = 0; v < tile_vectors; ++v) {
        float* const place = product_[entry] + v * lanes;
        const Vector by_logit =
            hn::Mul(hn::Sub(hn::Load(df, place), common[v]), hn::Load(df, weights_[entry] + v * lanes));
        hn::Store(by_logit, df, place);
        sum = hn::Add(sum, by_logit);
      }
      by_bias_[0][entry] = (offset > 0 ? by_bias_[0][entry] : 0) + hn::ReduceSum(df, sum);
      to_words(product_[entry], panel_width, 1, paired_, by_logits_[entry] + words_in(offset));
    }
  }

  /// One step, for the batch of `count` queries from `first`.
  void move(int64_t first, int64_t count, float length) {
    for (int64_t channel = 0; channel < dim_; channel += panel_width) {
      const float* const panel = query_rows_[channel / panel_width] + words_in(first) * panel_width;
      multiply_into(product_, by_logits_, entries_, panel, words_in(count));
      for (int64_t entry = 0; entry < entries_; ++entry) {
        for_vectors(std::min(panel_width, dim_ - channel), [&](int64_t i, int64_t size) KVPRESS_INLINE {
          float* const place = job_.key_moves + entry * dim_ + channel + i;
          const Vector rate = hn::Mul(load(df, job_.key_rates + channel + i, size), hn::Set(df, length));
          const Vector direction = keys_.add(entry, channel + i, hn::Load(df, product_[entry] + i));
          store(hn::NegMulAdd(direction, rate, load(df, place, size)), df, place, size);
        });
      }
    }
    for (int64_t entry = 0; entry < entries_; ++entry)
      to_words(job_.key_moves + entry * dim_, dim_, log2_e, paired_, moves_[entry]);
    for_vectors(entries_, [&](int64_t i, int64_t size) KVPRESS_INLINE {
      const Vector direction = biases_.add(0, i, hn::Load(df, by_bias_[0] + i));
      store(hn::NegMulAdd(direction, hn::Set(df, job_.bias_rate * length), load(df, job_.bias + i, size)), df,
            job_.bias + i, size);
    });
  }

  const DescentJob& job_;
  const int64_t entries_ = job_.entries;
  const int64_t queries_ = job_.queries.count;
  const int64_t dim_ = job_.queries.format.dim;
  const int64_t batch_ = descent_batch(queries_);
  const int64_t panels_ = ceil_div(queries_, panel_width);
  const bool paired_ = can_pair(job_.queries.format);

  // A row of these is a whole panel.
  Table query_columns_{panels_, words_in(dim_) * panel_width};
  Table output_columns_{panels_, dim_ * panel_width};
  Table query_rows_{ceil_div(dim_, panel_width), words_in(panels_ * panel_width) * panel_width};
  // Left factors, in words
  Table values_{entries_, words_in(dim_)};
  Table value_columns_{dim_, words_in(entries_)};
  Table moves_{entries_, words_in(dim_)};
  Table by_logits_{entries_, words_in(batch_)};
  // For one panel of queries
  Table weights_{entries_, panel_width};
  Table sums_{dim_, panel_width};
  Table product_{entries_, panel_width};
  Table zipped_{std::max(entries_, dim_), panel_width};

  Table by_bias_{1, round_up(entries_, lanes)};
  Moments keys_{{entries_, round_up(dim_, lanes)}, {entries_, round_up(dim_, lanes)}};
  Moments biases_{{1, by_bias_.width()}, {1, by_bias_.width()}};
};

void run_descent(const DescentJob& job) { Descent(job).run(); }

}  // namespace
}  // namespace kvpress::ops::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace kvpress::ops::cpu {

HWY_EXPORT(run_descent);

void descend(const DescentJob& job) { HWY_DYNAMIC_DISPATCH(run_descent)(job); }

}  // namespace kvpress::ops::cpu
#endif
