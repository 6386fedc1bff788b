// Choosing each sequence's next token, with one block for each and without sorting.
//
// Top-k, top-p and the draw all ask one question: going through the tokens in some order, at which does a running sum
// reach a target? A radix search answers it. Weights are whole numbers, so their sums do not depend on the threads'
// order, and a seed always gives the same token.
#include <bit>

#include "common.cuh"

namespace kvpress::cuda {
namespace {

constexpr int sampling_threads = 1024;
constexpr int search_bits = 11;
constexpr int search_bins = 1 << search_bits;
/// The likeliest token's weight. The largest vocabulary's weights still add up within 64 bits.
constexpr float full_weight = 0x1p41F;

__device__ uint64_t block_max(uint64_t value) {
  __shared__ uint64_t of_warps[sampling_threads / warp_lanes];
  value = lane_max(value);
  if (threadIdx.x % warp_lanes == 0) of_warps[threadIdx.x / warp_lanes] = value;
  __syncthreads();
  return lane_max(of_warps[threadIdx.x % warp_lanes]);
}

template <class T>
__device__ T block_sum(T value) {
  return block_prefix<sampling_threads>(value).total;
}

/// A thread takes its tokens a few at a time. Bit b stands for its batches b, b + 32 and so on.
using Batches = uint32_t;
constexpr Batches all_batches = 0xFFFFFFFF;

/// One sequence's logits.
struct Logits {
  const float* values;
  int count;
  int token_bits;

  /// Calls visit(token, logit) for this thread's tokens in the `wanted` batches, and returns the batches in which it
  /// was true of any. So a search that has narrowed skips nearly all.
  template <class Visit>
  __device__ Batches filter(Batches wanted, const Visit& visit) const {
    constexpr int in_flight = 8;
    Batches found = 0;
    Batches batch = 1;
    for (int first = static_cast<int>(threadIdx.x); first < count; first += in_flight * sampling_threads) {
      if ((wanted & batch) != 0) {
        float held[in_flight];
        for (int i = 0; i < in_flight; ++i) held[i] = values[lesser(first + i * sampling_threads, count - 1)];
#pragma unroll
        for (int i = 0; i < in_flight; ++i) {
          if (first + i * sampling_threads < count && visit(first + i * sampling_threads, held[i])) found |= batch;
        }
      }
      batch = batch << 1 | batch >> 31;
    }
    return found;
  }

  template <class Visit>
  __device__ void for_own(const Visit& visit) const {
    filter(all_batches, [&](int token, float logit) {
      visit(token, logit);
      return true;
    });
  }

  /// Higher for the higher logit, and of equal ones for the lower token.
  __device__ uint64_t key(int token, float logit) const {
    return uint64_t{rank_bits(logit)} << token_bits | (((1U << token_bits) - 1) ^ token);
  }
  __device__ int token_of(uint64_t key) const { return static_cast<int>(~key & ((1U << token_bits) - 1)); }

  __device__ int highest() const {
    uint64_t best = 0;
    for_own([&](int token, float logit) { best = greater(best, key(token, logit)); });
    return token_of(block_max(best));
  }
};

/// The token at which a running sum has reached its target, and the sum with that token.
struct Reached {
  uint64_t key;
  uint64_t sum;
};

/// Two native atomics, where one of 64 bits would be a loop.
struct Bin {
  unsigned low;
  unsigned high;

  __device__ void add(uint64_t amount) {
    const auto own_low = static_cast<unsigned>(amount);
    const bool carries = atomicAdd(&low, own_low) > ~own_low;
    const unsigned own_high = static_cast<unsigned>(amount >> 32) + (carries ? 1 : 0);
    if (own_high != 0) atomicAdd(&high, own_high);
  }

  __device__ uint64_t take() {
    const uint64_t amount = uint64_t{high} << 32 | low;
    low = high = 0;
    return amount;
  }
};

struct Search {
  Bin bins[search_bins];  ///< Zero between passes
  Reached reached;
};

/// Goes through the tokens by falling keys, of which only the lowest `key_bits` count. `target` is from 1 to the sum of
/// all amounts, which are 0 outside the `batches`.
template <class Amount>
__device__ Reached find(Search& search, const Logits& logits, Batches batches, int key_bits, uint64_t target,
                        const Amount& amount_of) {
  constexpr int each = search_bins / sampling_threads;
  const uint64_t mask = (uint64_t{1} << key_bits) - 1;
  Reached so_far{0, 0};  // The digits that are fixed, and the sum of all higher keys
  for (int above = key_bits; above > 0; above -= search_bits) {
    const int shift = greater(above - search_bits, 0);
    batches = logits.filter(batches, [&](int token, float logit) {
      const uint64_t rest = (logits.key(token, logit) & mask) ^ so_far.key;
      const uint64_t amount = rest >> above == 0 ? amount_of(token, logit) : 0;
      if (amount != 0) search.bins[rest >> shift].add(amount);
      return amount != 0;
    });
    __syncthreads();
    const int highest = search_bins - 1 - static_cast<int>(threadIdx.x) * each;
    uint64_t amounts[each];
    uint64_t own = 0;
    for (int i = 0; i < each; ++i) {
      amounts[i] = search.bins[highest - i].take();
      own += amounts[i];
    }
    uint64_t sum = so_far.sum + block_prefix<sampling_threads>(own).before;
    for (int i = 0; i < each; sum += amounts[i++]) {
      if (sum >= target || sum + amounts[i] < target) continue;
      search.reached = {so_far.key | static_cast<uint64_t>(highest - i) << shift, shift == 0 ? sum + amounts[i] : sum};
    }
    __syncthreads();
    so_far = search.reached;
  }
  return so_far;
}

/// As ops::reference::choose draws, which also decides the order: by token, unless top-k or top-p cuts.
__device__ int draw_token(const Logits& logits, float best, const Draw& draw) {
  __shared__ Search search;
  for (int bin = static_cast<int>(threadIdx.x); bin < search_bins; bin += sampling_threads) search.bins[bin] = {0, 0};
  const auto floor = static_cast<float>(best - 32 * draw.temperature);
  const auto steepness = static_cast<float>(lesser(log2_e / draw.temperature, 3e38));
  uint64_t lowest_key = 0;
  const auto counts = [&](int token, float logit) -> uint64_t {
    return logit >= floor && logits.key(token, logit) >= lowest_key ? 1 : 0;
  };
  const auto weight = [&](int token, float logit) -> uint64_t {
    return counts(token, logit) != 0 ? static_cast<uint64_t>(exp2f((logit - best) * steepness) * full_weight) : 0;
  };
  Batches candidates = all_batches;
  const auto sum_of = [&](const auto& amount_of) {
    uint64_t own = 0;
    candidates = logits.filter(candidates, [&](int token, float logit) {
      const uint64_t amount = amount_of(token, logit);
      own += amount;
      return amount != 0;
    });
    return block_sum(own);
  };

  const int sorted_bits = 32 + logits.token_bits;
  const bool cuts_at_k = draw.top_k > 0 && static_cast<uint64_t>(draw.top_k) < sum_of(counts);
  if (cuts_at_k) lowest_key = find(search, logits, candidates, sorted_bits, draw.top_k, counts).key;
  uint64_t total = sum_of(weight);
  if (draw.top_p < 1) {
    const auto wanted = static_cast<uint64_t>(ceil(draw.top_p * static_cast<double>(total)));
    const Reached cut =
        find(search, logits, candidates, sorted_bits, lesser(greater<uint64_t>(wanted, 1), total), weight);
    lowest_key = cut.key;
    total = cut.sum;
  }
  const uint64_t target = lesser(static_cast<uint64_t>(draw.point * static_cast<double>(total)) + 1, total);
  const int key_bits = cuts_at_k || draw.top_p < 1 ? sorted_bits : logits.token_bits;
  return logits.token_of(find(search, logits, candidates, key_bits, target, weight).key);
}

__device__ Logits with_penalty(const Logits& logits, const Draw& draw, const int32_t* tokens, float* copy) {
  logits.for_own([&](int token, float logit) { copy[token] = logit; });
  __syncthreads();
  for (int i = static_cast<int>(threadIdx.x); i < draw.penalised; i += sampling_threads) {
    const float logit = logits.values[tokens[i]];
    copy[tokens[i]] = logit > 0 ? logit / draw.penalty : logit * draw.penalty;
  }
  __syncthreads();
  return {copy, logits.count, logits.token_bits};
}

__global__ void __launch_bounds__(sampling_threads) choose_tokens(SamplingJob job, int token_bits) {
  const Draw& draw = job.draws[blockIdx.x];
  const int64_t start = blockIdx.x * job.vocabulary;
  const Logits raw{job.logits + start, static_cast<int>(job.vocabulary), token_bits};
  int token = raw.highest();
  const float best = raw.values[token];
  float own = 0;
  raw.for_own([&](int /*token*/, float logit) { own += isfinite(logit) ? expf(logit - best) : NAN; });
  const float log_total = logf(block_sum(own));

  if (draw.forced >= 0) {
    token = draw.forced;
  } else if (!isnan(log_total)) {
    Logits logits = raw;
    if (draw.penalised > 0) {
      logits = with_penalty(raw, draw, job.penalised + draw.first_penalised, job.scratch + start);
      token = logits.highest();
    }
    // A penalty may overflow, and infinity leaves nothing to draw.
    if (draw.temperature > 0 && isfinite(logits.values[token])) token = draw_token(logits, logits.values[token], draw);
  }
  if (threadIdx.x != 0) return;
  job.choices[2 * int64_t{blockIdx.x}] = static_cast<float>(token);
  job.choices[2 * int64_t{blockIdx.x} + 1] = raw.values[token] - best - log_total;
}

}  // namespace

void sample(const SamplingJob& job, Stream stream) {
  launch("choose_tokens", choose_tokens, grid_of(job.sequences), sampling_threads, stream, job,
         static_cast<int>(std::bit_width(static_cast<uint64_t>(job.vocabulary))));
}

}  // namespace kvpress::cuda
