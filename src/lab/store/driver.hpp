#pragma once

#include <kvpress/pipeline/pipeline.hpp>

#include "core/json.hpp"
#include "core/notify.hpp"
#include "ops/type_names.hpp"
#include "store/ranks.hpp"

namespace kvpress::detail {

using CountedProgress = std::function<void(int64_t done, int64_t total)>;

/// What a long run leaves to the program that drives it, as the library neither prints nor downloads unasked. A run
/// checks all that it can before it asks for the model.
struct Driver {
  std::function<Pipeline()> load_pipeline;
  /// AnyPress::bound_to(), which may first have to fetch the press's assets.
  std::function<AnyPress(const AnyPress&, const Model&)> bind;
  /// The work lasts as long as what this returns.
  std::function<CountedProgress(const std::string& label)> begin_work;
  Notify note;
  Notify warn;
};

/// The model of a run as the user named it, which is how the results record it, and this process's part in the run.
struct RunSetup {
  std::string model;
  std::string dtype = "auto";
  std::string weights;  ///< Empty unless they are quantized as they load
  PromptOptions prompts;
  std::vector<std::string> plugins;
  bool names_control_tokens = false;  ///< The user chose how `prompts` reads them, and did not leave it to the default.
  Rank rank;

  /// The settings that every kind of run stores, each with a value that its flag takes. See run_settings.hpp.
  OrderedJson settings(const CompressOptions& cache) const;
  /// Where the user left that open, takes how control tokens are read from the settings `stored` with `results`.
  void resume(const Json& stored, const std::filesystem::path& results);
  /// Says so if that has allowed them. Call it once the run is known to resume.
  void note_resumed(const std::filesystem::path& results, const Notify& note) const;
};

/// No type stands for the model's own, whose name is "auto".
SessionOptions with_cache_type(SessionOptions options, std::optional<CacheType> type);
std::optional<CacheType> cache_type_of(const SessionOptions& options);
std::string cache_type_name(std::optional<CacheType> type);

/// generate_batch(), for the requests that `start` makes of the numbers below `count`.
void generate_each(const Model& model, size_t count, int64_t batch_size,
                   const std::function<GenerationRequest(size_t)>& start,
                   const std::function<void(int64_t, Generation)>& done);

}  // namespace kvpress::detail
