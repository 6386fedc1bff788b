#pragma once

#include "row_readers.cuh"

// What the attention kernel gives to its loops over keys, and what they give back.
namespace kvpress::cuda {

/// Before and after a run, each warp sees to one query.
constexpr int attention_warps = block_queries;
constexpr int attention_threads = attention_warps * warp_lanes;

/// The rows of a run that a block takes.
struct Share {
  int begin;
  int end;
};

struct Reading {
  StoredRows keys;
  StoredRows values;
  const float* biases;  ///< Or null
  Share share;
};

/// A vector for each of a block's queries, with up to 8 × `Lanes` channels.
template <int Lanes>
using QueryVectors = Eight[block_queries][Lanes];

/// The softmaxes of a block's queries over one warp's keys. Weights are 2^(score − peak).
template <int Lanes>
struct WarpStates {
  QueryVectors<Lanes> sums;
  float peaks[block_queries];
  float totals[block_queries];
};

/// For powers of two. Beyond the bounds, the change of base could overflow.
__device__ inline float bounded(float bias) { return log2_e * fminf(fmaxf(bias, -1e38F), 1e38F); }

}  // namespace kvpress::cuda
