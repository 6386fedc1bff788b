#include "store/ranks.hpp"

#include <array>
#include <charconv>

#include "core/fail.hpp"

namespace kvpress::detail {
namespace {

std::optional<int64_t> launcher_number(const char* name) {
  const char* const value = std::getenv(name);
  if (value == nullptr || *value == '\0') return std::nullopt;
  const std::string_view text = value;
  int64_t number = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), number);
  // Slurm writes tasks per node as "4(x2),3".
  if (error != std::errc() || number < 0 || (end != text.end() && *end != '(' && *end != ',')) {
    fail("the variable {} must be a whole number, but is {:?}", name, text);
  }
  return number;
}

/// sbatch and salloc set SLURM_PROCID and SLURM_NTASKS for the job's script too, which is a single process.
bool is_slurm_script() {
  constexpr int64_t first_reserved_step = 0xFFFFFFF0;  // Slurm numbers the batch and interactive steps from here.
  if (std::getenv("SLURM_JOB_ID") == nullptr && std::getenv("SLURM_JOBID") == nullptr) return false;
  if (const std::optional<int64_t> step = launcher_number("SLURM_STEP_ID")) return *step >= first_reserved_step;
  return !launcher_number("SLURM_STEP_NUM_TASKS") && launcher_number("SLURM_PROCID") == 0;
}

}  // namespace

Rank Rank::from_environment() {
  // Inner launchers first: torchrun or mpirun may run inside a Slurm job.
  constexpr std::array<std::array<const char*, 4>, 5> launchers{
      {{"RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"},
       {"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"},
       {"PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"},
       {"SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", "SLURM_STEP_TASKS_PER_NODE"},
       {"SLURM_PROCID", "SLURM_NTASKS", "SLURM_LOCALID", "SLURM_NTASKS_PER_NODE"}}};
  for (const auto& [rank, size, local_rank, local_size] : launchers) {
    if (!launcher_number(rank) || !launcher_number(size)) continue;
    if (std::string_view(rank) == "SLURM_PROCID" && is_slurm_script()) break;
    const int64_t local = launcher_number(local_rank).value_or(launcher_number("SLURM_LOCALID").value_or(0));
    return {*launcher_number(rank), *launcher_number(size), local,
            std::max(launcher_number(local_size).value_or(1), local + 1)};
  }
  return {};
}

std::filesystem::path rank_path(const std::filesystem::path& stem, int64_t rank) {
  return fmt::format("{}.rank{}.jsonl", stem.string(), rank);
}

std::pair<std::string, std::optional<int64_t>> split_rank_path(const std::filesystem::path& file) {
  constexpr std::string_view mark = ".rank";
  const std::string path = file.lexically_normal();
  const size_t at = path.rfind(mark);
  if (at == std::string::npos) return {path, std::nullopt};
  int64_t rank = 0;
  const auto [end, error] = std::from_chars(path.data() + at + mark.size(), path.data() + path.size(), rank);
  if (error != std::errc() || std::string_view(end) != ".jsonl") return {path, std::nullopt};
  return {path.substr(0, at), rank};
}

std::map<int64_t, std::filesystem::path> rank_files(const std::filesystem::path& stem) {
  std::map<int64_t, std::filesystem::path> files;
  std::error_code no_folder;
  for (const auto& entry : std::filesystem::directory_iterator("." / stem.parent_path(), no_folder)) {
    const std::optional<int64_t> rank = split_rank_path(entry.path()).second;
    if (rank && rank_path(stem, *rank).filename() == entry.path().filename()) files[*rank] = rank_path(stem, *rank);
  }
  return files;
}

}  // namespace kvpress::detail
