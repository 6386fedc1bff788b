#pragma once

#include "cli/command.hpp"
#include "store/driver.hpp"
#include "store/inputs.hpp"
#include "sweep/sweep.hpp"

// Flags that several commands share.
namespace kvpress::cli {

/// Accepts whole numbers from `lowest` to 2^31 − 1.
CLI::Validator at_least(int64_t lowest);

/// A whole number of at least `lowest`, whose default --help shows.
void add_count(CLI::App& app, const std::string& name, int64_t& count, int64_t lowest, const std::string& help);

/// A flag that may be given many times, with one value each time, taken as it is.
void add_repeated(CLI::App& app, const std::string& name, std::vector<std::string>& values, const std::string& help);

/// A number of bytes, with or without a unit.
CLI::Option* add_size_flag(CLI::App& app, const std::string& name, int64_t& bytes, const std::string& help);

void add_sampling_flags(CLI::App& app, GenerateOptions& options);

void add_encoding_flag(CLI::App& app, std::string& encoding);

/// A file's text, or standard input's for "-".
std::string read_input(const std::string& file, const std::string& encoding);

struct PluginFlags {
  std::vector<std::string> files;

  void add_to(CLI::App& app);
  Registry registry() const;
};

struct ModelFlags {
  detail::RunSetup setup;
  std::string device = "auto";
  std::string device_map;
  int threads = 0;
  bool may_spread = true;  ///< False where ranks on one machine each take their own GPU.

  /// The model is required unless `setup` already has a default.
  void add_to(CLI::App& app);
  /// For the commands that build prompts.
  void add_prompt_flags_to(CLI::App& app);
  void add_chat_template_flag_to(CLI::App& app);
  Model load_model() const;
  Model random_model() const;
  Pipeline load_pipeline() const;
  /// Loads this model, and reports to the terminal. It refers to these flags.
  detail::Driver driver() const;

 private:
  ModelOptions apply() const;
};

/// For the commands that several processes share.
struct RankFlags {
  std::optional<int64_t> rank;
  std::optional<int64_t> world_size;
  std::optional<int64_t> local_rank;

  void add_to(CLI::App& app);
  /// Completes the model's setup, and returns it. The rank is the launcher's unless the flags say otherwise, and it
  /// chooses the model's device.
  detail::RunSetup settle(ModelFlags& model, const PluginFlags& plugins) const;
};

void add_keep_prompt_flag(CLI::App& app, bool& keep_prompt);

struct CacheFlags {
  std::string type = "auto";
  int64_t prefill_chunk = 0;

  void add_to(CLI::App& app);
  CompressOptions options() const;
};

/// CacheFlags with several types.
void add_cache_sweep_flags(CLI::App& app, std::vector<std::string>& types, int64_t& prefill_chunk);

/// One press, with an optional budget.
struct PressFlags {
  PluginFlags plugins;
  std::string spec;
  std::optional<double> ratio;
  std::optional<int64_t> count;

  void add_to(CLI::App& app);
  AnyPress make() const;
};

/// Every pairing of some presses and some budgets.
struct SweepFlags {
  PluginFlags plugins;
  std::vector<std::string> specs;
  std::vector<double> ratios;
  std::vector<int64_t> counts;

  void add_to(CLI::App& app);
  std::vector<detail::SweepPoint> make() const;
};

/// Loads the press's assets, fetching them if need be.
AnyPress bind_press(const AnyPress& press, const Model& model);

}  // namespace kvpress::cli
