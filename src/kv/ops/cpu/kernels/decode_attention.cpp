#include <cmath>
#include <vector>

#include "ops/cpu/kernels/visibility.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/cpu/kernels/decode_attention.cpp"
#include <hwy/foreach_target.h>

#include "ops/cpu/kernels/strided-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace kvpress::ops::cpu::HWY_NAMESPACE {
namespace {

/// Parts are cut into chunks of a fixed size, so threads share the work evenly and their number changes no bit.
constexpr int64_t chunk_keys = 256;

/// Memory that a loop asks for piece by piece, so that it has arrived when the next loop reads it.
struct Fetch {
  const std::byte* next;
  int64_t step;
};

/// output[i] = weights[i] · values, for `Vectors` vectors of channels. Only the last may be incomplete.
template <int Inputs, int Vectors, class Reader>
HWY_NOINLINE void weigh_pass(Reader read, const Rows& values, int64_t channel, const float* weights, float* output,
                             int64_t output_stride, Fetch& fetch) {
  constexpr int stride = stride_of<Reader>();
  const int64_t row_bytes = values.format.bytes();
  const int64_t count = Vectors > 1 ? lanes : values.format.dim - channel;
  const std::byte* ahead = fetch.next;
  const int64_t step = fetch.step;
  fetch.next += step * values.count;
  Vector sums[Inputs][Vectors];
  // Unless every loop over them is unrolled early, GCC writes the sums to memory for each key.
  HWY_UNROLL(4)
  for (int i = 0; i < Inputs; ++i) {
    HWY_UNROLL(4)
    for (int v = 0; v < Vectors; ++v) sums[i][v] = hn::Zero(df);
  }
  const std::byte* row = values.data;
  for (int64_t key = 0; key < values.count; ++key, row += row_bytes, ahead += step) {
    // Keys may be twice as wide as values.
    for (int64_t line = 0; line <= std::min<int64_t>(2 * Vectors * Reader::vector_bytes, 192); line += 64)
      hwy::Prefetch(ahead + line);
    HWY_UNROLL(4)
    for (int v = 0; v < Vectors; v += stride) {
      read_each(read, row, channel + v * lanes, count, [&](int j, Vector value) KVPRESS_INLINE {
        HWY_UNROLL(4)
        for (int i = 0; i < Inputs; ++i)
          sums[i][v + j] = hn::MulAdd(hn::Set(df, weights[i * chunk_keys + key]), value, sums[i][v + j]);
      });
    }
  }
  HWY_UNROLL(4)
  for (int i = 0; i < Inputs; ++i) {
    HWY_UNROLL(4)
    for (int v = 0; v < Vectors; v += stride)
      store_in_order<Reader>(sums[i] + v, output + i * output_stride + channel + v * lanes);
  }
}

template <class Reader>
HWY_INLINE void weigh_values(Reader read, const Rows& values, const float* weights, int64_t group, float* output,
                             int64_t stride, const Rows& next_keys) {
  constexpr int fewest = stride_of<Reader>();
  in_passes<Reader>(group, [&](int64_t first, auto size) HWY_ATTR {
    constexpr int most = has_32_registers || size() <= 2 ? 4 : 2;
    const float* const own = weights + first * chunk_keys;
    const int64_t passes = std::max<int64_t>(values.format.dim / (most * lanes), 1);
    Fetch fetch{next_keys.data, ceil_div(next_keys.count * next_keys.format.bytes(), passes * values.count)};
    int64_t channel = 0;
    for (; channel + most * lanes <= values.format.dim; channel += most * lanes)
      weigh_pass<size(), most>(read, values, channel, own, output + first * stride, stride, fetch);
    for (; channel < values.format.dim; channel += fewest * lanes)
      weigh_pass<size(), fewest>(read, values, channel, own, output + first * stride, stride, fetch);
  });
}

struct Chunk {
  const HeadJob* head;
  const HeadPart* part;
  int64_t first;
  int64_t count;
  Rows next_keys = keys();  ///< What it asks for while it weighs its values

  Rows keys() const { return part->keys.part(first, count); }
  Rows values() const { return part->values.part(first, count); }
};

/// For each chunk and query: the weighted values, then the highest score and the sum of weights relative to it.
struct Partials {
  int64_t dim;
  int64_t padded_dim = round_up(dim, lanes);
  int64_t stride = padded_dim + lanes;

  float& peak(float* partial) const { return partial[padded_dim]; }
  float& total(float* partial) const { return partial[padded_dim + 1]; }
};

/// Multiplies each query's numbers ([group, chunk_keys]) by what a LevelReader leaves out of their rows.
void apply_scales(const Rows& rows, float* numbers, int64_t group) {
  const int64_t row_bytes = rows.format.bytes();
  const int64_t padded = round_up(rows.count, lanes);
  HWY_ALIGN float scales[chunk_keys];
  for (int64_t row = 0; row < rows.count; ++row) scales[row] = scale_of_row(rows.data + row * row_bytes, row_bytes);
  std::fill(scales + rows.count, scales + padded, 0.0F);
  const Vector step = hn::Set(df, level_step(rows.format.bits()));
  for (int64_t row = 0; row < padded; row += lanes) {
    const Vector factor = hn::Mul(hn::Load(df, scales + row), step);
    for (float* own = numbers + row; own < numbers + group * chunk_keys; own += chunk_keys)
      hn::StoreU(hn::Mul(hn::LoadU(df, own), factor), df, own);
  }
}

/// `scores` ([group, chunk_keys]) get the products of `queries` ([group, dim]) and `keys`. It reorders the queries.
void score_keys(const Chunk& chunk, float* queries, int64_t group, float* scores) {
  const Rows keys = chunk.keys();
  with_quickest_reader(keys.format, [&](auto read) HWY_ATTR {
    to_reader_order<decltype(read)>(queries, group * keys.format.dim);
    for (int64_t key = 0; key < keys.count; key += streams * lanes) {
      Streams rows{.prefetch_bytes = chunk.values().part(key, 0).data - keys.part(key, 0).data};
      for (int s = 0; s < streams; ++s) {
        const int64_t first = std::min(key + s * lanes, keys.count - 1);
        rows.blocks[s] = keys.part(first, std::min(lanes, keys.count - first));
      }
      dot_rows(read, rows, queries, group, scores + key, chunk_keys);
    }
  });
  if (keys.format.quantized()) apply_scales(keys, scores, group);
}

/// Fills `partials` from the chunk's rows as they are stored. `scores` is scratch of [group, chunk_keys].
void attend_stored(const Chunk& chunk, float* queries, int64_t group, const Partials& layout, float* scores,
                   float* partials) {
  const HeadPart& part = *chunk.part;
  score_keys(chunk, queries, group, scores);
  const int64_t padded = round_up(chunk.count, lanes);
  for (int64_t q = 0; q < group; ++q) {
    float* const own = scores + q * chunk_keys;
    float* const partial = partials + q * layout.stride;
    if (part.bias != nullptr) add_bias(own, part.bias + chunk.first, chunk.count);
    std::fill(own + chunk.count, own + padded, minus_infinity);
    layout.peak(partial) = highest(own, padded);
    layout.total(partial) = exponentiate(own, padded, layout.peak(partial));
  }
  const Rows values = chunk.values();
  if (values.format.quantized()) apply_scales(values, scores, group);
  with_quickest_reader(values.format, [&](auto read) HWY_ATTR {
    weigh_values(read, values, scores, group, partials, layout.stride, chunk.next_keys);
  });
}

void attend_chunk(const AttentionJob& job, const Chunk& chunk, const Partials& layout, float* scratch,
                  float* partials) {
  float* const scores = scratch;  // [group, chunk_keys]
  float* const queries = scores + job.group * chunk_keys;
  for (int64_t q = 0; q < job.group; ++q) {
    const float* const query = chunk.head->queries + q * job.query_head_stride;
    for (int64_t i = 0; i < layout.dim; ++i) queries[q * layout.dim + i] = query[i] * (job.scale * log2_e);
  }
  if (chunk.part->calibration == nullptr) return attend_stored(chunk, queries, job.group, layout, scores, partials);

  const HeadCalibration calibration(*chunk.part);
  float* const centre_logits = queries + job.group * layout.dim;
  for (int64_t q = 0; q < job.group; ++q) centre_logits[q] = calibration.to_stored_query(queries + q * layout.dim);
  attend_stored(chunk, queries, job.group, layout, scores, partials);
  for (int64_t q = 0; q < job.group; ++q) {
    float* const partial = partials + q * layout.stride;
    // The centre moves all of the chunk's scores alike, so it changes none of their weights relative to the peak.
    layout.peak(partial) += centre_logits[q];
    calibration.to_plain_sum(partial, layout.total(partial));
  }
}

void merge(const Partials& layout, float* partials, int64_t count, int64_t stride, float* output) {
  float peak = minus_infinity;
  for (int64_t c = 0; c < count; ++c) peak = std::max(peak, layout.peak(partials + c * stride));
  float total = 0;
  std::fill_n(output, layout.dim, 0.0F);
  for (int64_t c = 0; c < count; ++c, partials += stride) {
    const float factor = std::exp2(layout.peak(partials) - peak);
    total += factor * layout.total(partials);
    for (int64_t i = 0; i < layout.dim; ++i) output[i] += factor * partials[i];
  }
  for (int64_t i = 0; i < layout.dim; ++i) output[i] /= total;
}

/// A short chunk has no time to fetch a long one's keys, so each fetches those of the next of its own kind.
void link_for_fetching(std::vector<Chunk>& chunks) {
  Chunk* last_long = nullptr;
  Chunk* last_short = nullptr;
  for (Chunk& chunk : chunks) {
    Chunk*& last = chunk.count > chunk_keys / 2 ? last_long : last_short;
    if (last != nullptr) last->next_keys = chunk.keys();
    last = &chunk;
  }
}

/// What each head's query sees, head after head.
std::vector<Chunk> visible_chunks(const AttentionJob& job) {
  int64_t most = 0;
  for (const HeadJob& head : job.heads) {
    for (const HeadPart& part : head.parts) most += ceil_div(part.keys.count, chunk_keys);
  }
  std::vector<Chunk> chunks;
  chunks.reserve(most);
  for (const HeadJob& head : job.heads) {
    for (const HeadPart& part : head.parts) {
      const auto [begin, end] = visible_from_token(head, part, 0, job.sliding_window);
      for (int64_t first = begin; first < end; first += chunk_keys) {
        chunks.push_back({&head, &part, first, std::min(chunk_keys, end - first)});
      }
    }
  }
  link_for_fetching(chunks);
  return chunks;
}

void run_decode_attention(const AttentionJob& job) {
  const std::vector<Chunk> chunks = visible_chunks(job);
  const Partials layout{job.heads[0].open().keys.format.dim};
  const int64_t chunk_size = job.group * layout.stride;
  const int64_t scratch_size = job.group * (chunk_keys + layout.padded_dim + lanes);
  const Floats partials(std::ssize(chunks) * chunk_size);
  const Floats scratch(job.threads * scratch_size);
  in_turns(std::ssize(chunks), job.threads, [&](int64_t c, int thread) HWY_ATTR {
    attend_chunk(job, chunks[c], layout, scratch.data() + thread * scratch_size, partials.data() + c * chunk_size);
  });
  for (int64_t first = 0, last = 0; first < std::ssize(chunks); first = last) {
    while (last < std::ssize(chunks) && chunks[last].head == chunks[first].head) ++last;
    for (int64_t q = 0; q < job.group; ++q) {
      merge(layout, partials.data() + first * chunk_size + q * layout.stride, last - first, chunk_size,
            chunks[first].head->output + q * layout.dim);
    }
  }
}

}  // namespace
}  // namespace kvpress::ops::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace kvpress::ops::cpu {

HWY_EXPORT(run_decode_attention);

void decode_attention(const AttentionJob& job) { HWY_DYNAMIC_DISPATCH(run_decode_attention)(job); }

}  // namespace kvpress::ops::cpu
#endif
