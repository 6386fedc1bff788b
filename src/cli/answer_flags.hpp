#pragma once

#include "cli/flags.hpp"

namespace kvpress::cli {

/// What `generate` and `chat` have in common: the model, what it reads first, the cache, and how it answers.
struct AnswerFlags {
  struct ContextFile {
    std::string name;
    bool protect = false;
  };

  ModelFlags model;
  PressFlags press;
  CacheFlags cache;
  GenerateOptions generate;
  std::string system;
  std::vector<ContextFile> context_files;
  std::string encoding;
  int64_t cache_limit = 0;
  bool enable_thinking = false;
  std::string save_file;
  std::string load_file;

  void add_to(CLI::App& app);
  /// Throws if the flags make no sense together.
  AnyPress make_press() const;
  std::vector<Document> read_documents() const;
  CompressOptions compress_options() const;
  /// Throws if --save-cache names one of `inputs` or of the flags' own, or cannot be written.
  void check_save_file(const Pipeline& pipeline, const AnyPress& bound, detail::Inputs inputs = {}) const;
  /// The press for a cache that was saved with the spec `saved`. Throws if --press asks for another.
  AnyPress saved_press(const std::string& saved, const AnyPress& asked, const Model& loaded) const;
};

/// The `cache` object of JSON output.
OrderedJson describe_cache(const Session& session, bool show_kept);
OrderedJson describe_answer(const Answer& answer, bool show_kept);
/// A line on standard error for each.
void summarize_choices(std::span<const Choice> choices);
/// A line on standard error.
void summarize_cache(std::string_view what, const CacheStats& stats);

}  // namespace kvpress::cli
