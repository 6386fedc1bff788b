#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <string>

namespace kvpress::detail {

/// One of several processes that share a run.
struct Rank {
  int64_t rank = 0;
  int64_t world_size = 1;
  int64_t local_rank = 0;
  int64_t local_size = 1;

  /// From the variables of torchrun, Open MPI, MPICH or Slurm's srun.
  static Rank from_environment();
};

/// `{stem}.rank{rank}.jsonl`
std::filesystem::path rank_path(const std::filesystem::path& stem, int64_t rank);
/// The stem and the rank of such a path. Any other path is its own stem.
std::pair<std::string, std::optional<int64_t>> split_rank_path(const std::filesystem::path& file);
/// Those that exist, by their rank.
std::map<int64_t, std::filesystem::path> rank_files(const std::filesystem::path& stem);

}  // namespace kvpress::detail
