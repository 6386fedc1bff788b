#pragma once

#include <kvpress/pipeline/pipeline.hpp>

namespace kvpress {

struct ProfileOptions {
  int64_t length = 512;  ///< Tokens in a passage, and distances in a prototype.
  int64_t max_passages = 64;
  int64_t clusters = 4;
  uint64_t seed = 0;
  Progress progress;
};

/// What presses can learn of a model's query heads from ordinary text.
struct Profile {
  /// For ProactiveCachePress: [layers, query heads, clusters, length]. Each head's attention by distance is measured on
  /// each passage, and k-means groups the passages. The largest cluster comes first.
  at::Tensor centroids;
  /// For TriAttentionPress: [layers, query heads, dim], the mean query before RoPE.
  at::Tensor query_means;
  /// The same shape: for each channel, the mean length of its RoPE pair, or its mean size if RoPE leaves it alone.
  at::Tensor query_magnitudes;
};

/// The texts are cut into passages, which the model reads once.
Profile build_profile(const Pipeline& pipeline, std::span<const std::string> texts, const ProfileOptions& options = {});
void save_profile(const std::filesystem::path& file, const Profile& profile);

}  // namespace kvpress
