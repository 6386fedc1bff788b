#pragma once

#include <kvpress/press/fitting.hpp>

namespace kvpress::fitting {

/// How the entries that stay are stored.
struct Widths {
  RowType keys = RowType::int4;
  RowType values = RowType::int4;
};

/// What one pass of probes tells about a chunk of a context: enough to compress it to any size without another.
class ChunkStudy {
 public:
  ChunkStudy(Runner& runner, EntryRange chunk);

  /// Adds to each layer's `replacements` what stays of the chunk if it is to be `shrink` times smaller.
  void compress(double shrink, Widths widths, std::span<Replacement> replacements) const;

 private:
  struct LayerStudy {
    std::vector<AttentionTarget> targets;  ///< For each of head_batches(), with the wide tensors in wide_targets_
    at::Tensor calibration;
  };

  LayerStudy study(const Layer& layer, const ProbeQueries& all_probes, std::vector<at::Tensor>& importance) const;
  int64_t target_queries() const { return 2 * chunk_.size(); }
  void allocate_targets(int64_t probe_tokens);
  int64_t affordable_entries(double shrink, Widths widths) const;
  void compress_layer(const Layer& layer, const LayerStudy& study, const at::Tensor& stays, Widths widths,
                      Replacement& replacement) const;

  Runner* runner_;
  EntryRange chunk_;
  int64_t first_position_;
  /// 1 if the chunk has the sequence's first entry, else 0. It is unlike all others, so it always stays, unrounded.
  int64_t sinks_;
  /// For each layer [2, heads, queries, dim], bfloat16, in one allocation. Many small tensors among the large
  /// temporaries would fragment the heap.
  std::vector<at::Tensor> wide_targets_;
  std::vector<LayerStudy> layers_;
  at::Tensor ranks_;  ///< [all layers' heads, entries], on the CPU: how many entries matter more than each
};

/// Of one entry in `layer`, with its position and bias.
int64_t rounded_entry_bytes(const Layer& layer, Widths widths);
/// The same, if it stays unrounded.
int64_t exact_entry_bytes(const Layer& layer);
/// Of one entry's key and value in the model's type.
int64_t uncompressed_entry_bytes(const Layer& layer);

}  // namespace kvpress::fitting
