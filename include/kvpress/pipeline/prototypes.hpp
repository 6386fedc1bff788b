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

/// Prototypes for ProactiveCachePress: [layers, query heads, clusters, length]. The texts are cut into passages, each
/// head's attention by distance is measured on each, and k-means groups the passages. The largest cluster comes first.
at::Tensor build_prototypes(const Pipeline& pipeline, std::span<const std::string> texts,
                            const ProfileOptions& options = {});

void save_prototypes(const std::filesystem::path& file, const at::Tensor& centroids);

}  // namespace kvpress
