#pragma once

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <kvpress/ops/row_format.hpp>
#include <span>

// The CPU kernels, over plain pointers. Their fronts have checked every size.
namespace kvpress::ops::cpu {

/// The Highway target that run-time dispatch picks on this machine.
const char* target_name();

/// A contiguous matrix: weights, or one head's keys or values.
struct Rows {
  const std::byte* data = nullptr;
  int64_t count = 0;
  RowFormat format;

  Rows part(int64_t first, int64_t size) const { return {data + first * format.bytes(), size, format}; }
};

void widen_rows(const Rows& rows, float* output);
/// For floating types.
void narrow_row(const float* input, RowFormat format, std::byte* row);

struct Product {
  Rows weight;
  const float* bias = nullptr;
};

enum class Gate { none, silu, gelu_tanh };

template <class Factor>
struct LinearJobOf {
  const float* input;  ///< [tokens, in]
  int64_t tokens;
  std::span<const Factor> products;  ///< Side by side in the output; with a gate, the gate's and then the other.
  float* output;
  bool accumulate = false;
  Gate gate = Gate::none;
  int threads = 1;
};

using LinearJob = LinearJobOf<Product>;

void linear(const LinearJob& job);

/// One head's entries in one part of a cache.
struct HeadPart {
  Rows keys;
  Rows values;
  const int32_t* positions;
  const float* bias = nullptr;
  const std::byte* calibration = nullptr;  ///< [3, dim], bfloat16
};

/// One cache head and the queries that read it.
struct HeadJob {
  std::span<const HeadPart> parts;  ///< The sealed ones, and then the open one.
  const float* queries;             ///< [tokens, group, dim], with AttentionJob's strides
  int64_t tokens;
  float* output;  ///< Attention: [tokens, group, dim]. Received attention: [group, keys].

  const HeadPart& open() const { return parts.back(); }
};

struct AttentionJob {
  std::span<const HeadJob> heads;
  int64_t group;
  int64_t query_token_stride;
  int64_t query_head_stride;
  int64_t output_stride;  ///< Between tokens; for received attention, between the heads of a group.
  float scale;
  int64_t sliding_window;
  int threads = 1;
};

/// For heads with one token each.
void decode_attention(const AttentionJob& job);
void prefill_attention(const AttentionJob& job);
/// Sums the weights that each key gets, or with `peak` takes the highest. For heads of one part.
void received_attention(const AttentionJob& job, int64_t first_position, bool peak);

/// [tokens, heads, dim] with the last dimension contiguous.
struct Vectors {
  float* data;
  int64_t tokens;
  int64_t heads;
  int64_t dim;
  int64_t token_stride;
  int64_t head_stride;

  float* at(int64_t token, int64_t head) const { return data + token * token_stride + head * head_stride; }
};

void rms_norm(const Vectors& input, const Vectors& output, const float* weight, float epsilon, int threads);
void rotate(const Vectors& heads, const float* cos, const float* sin, int64_t pairs, int threads);

/// One of the `steps` of a key descent. Adam has short memories there, as they are few.
struct AdamStep {
  static constexpr float mean_decay = 0.7F;
  static constexpr float square_decay = 0.95F;
  static constexpr float least_square = 1e-36F;
  int64_t step;
  int64_t steps;

  /// With the correction for moments that start at 0.
  float length() const {
    const auto share = [this](float decay) { return 1 - std::pow(decay, static_cast<float>(step + 1)); };
    return static_cast<float>(steps - step) / static_cast<float>(steps) * std::sqrt(share(square_decay)) /
           share(mean_decay);
  }
};

constexpr float most_logit_move = 6;
constexpr float least_denominator = 1e-12F;
/// The queries of one step, in whole panels of any processor.
constexpr int64_t descent_batch(int64_t queries) { return (queries + 511) / 512 * 64; }

/// One head of a KeyDescent.
struct DescentJob {
  const float* weights;
  const float* values;
  int64_t entries;
  Rows queries;
  Rows output;
  const float* elsewhere;
  const float* emphasis;
  float mass_weight;
  const float* key_rates;
  float bias_rate;
  int64_t steps;
  float* key_moves;  ///< Zero at first
  float* bias;
};

void descend(const DescentJob& job);

/// For each of `values`, how many of the rising `borders` are below it. A NaN is above all.
void count_below(std::span<const float> values, std::span<const float> borders, int64_t* counts);

/// Writes keys that order as the scores do, NaN highest, and are never 0. Returns whether there was a NaN.
bool order_keys(std::span<const float> scores, uint32_t* keys);

struct Cut {
  uint32_t key;  ///< The k-th highest.
  int64_t ties;  ///< How many keys equal to it are among the k highest.
};

/// Radix select, for k from 1 to the number of keys.
Cut find_cut(std::span<const uint32_t> keys, int64_t k);

/// The first, if several are equal. All must be finite.
int64_t index_of_highest(std::span<const float> values);

int64_t count_above(std::span<const float> scores, float bar);

}  // namespace kvpress::ops::cpu
