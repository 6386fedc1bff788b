#include "cli/answer_flags.hpp"

#include "cli/terminal.hpp"
#include "core/fail.hpp"
#include "ops/type_names.hpp"

namespace kvpress::cli {

void AnswerFlags::add_to(CLI::App& app) {
  model.add_to(app);
  model.add_prompt_flags_to(app);
  app.add_option("--system", system, "A system prompt, which no press evicts");
  const auto add_context_flag = [&](const std::string& name, bool protect, const std::string& help) {
    const auto add = [this, protect](const std::string& file) {
      if (!file.empty()) context_files.push_back({file, protect});
    };
    app.add_option_function<std::string>(name, add, help)->trigger_on_parse();
  };
  add_context_flag("--context", false, "A text file, or - for standard input; give it once for each document");
  add_context_flag("--protected-context", true, "Likewise, for a document that no press evicts from");
  add_encoding_flag(app, encoding);
  press.add_to(app);
  app.add_flag("--protect-prompt", generate.protect_prompt, "Let a decoding press evict from the answer alone");
  cache.add_to(app);
  add_size_flag(app, "--cache-limit", cache_limit,
                "The most that the cache may take, such as 512MiB; it chooses the budget and the chunk");
  add_count(app, "--max-new-tokens", generate.max_new_tokens, 0, "For each answer");
  add_repeated(app, "--stop", generate.stop, "Text before which an answer ends; give it once for each");
  add_sampling_flags(app, generate);
  app.add_flag("--enable-thinking", enable_thinking, "Let a reasoning model think first");
  app.add_option("--save-cache", save_file, "Write the compressed cache to this file");
  app.add_option("--load-cache", load_file, "Go on from a saved cache");
}

AnyPress AnswerFlags::make_press() const {
  generate.validate();
  if (!load_file.empty() && !context_files.empty() && press.spec.empty() && (press.ratio || press.count))
    throw InputError(
        "a loaded cache keeps its press and budget for further documents, so leave out --compression-ratio and "
        "--budget");
  return press.make();
}

std::vector<Document> AnswerFlags::read_documents() const {
  if (std::ranges::count(context_files, "-", &ContextFile::name) > 1)
    throw InputError("standard input can be only one of the documents");
  std::vector<Document> documents;
  for (const auto& [name, protect] : context_files) {
    documents.push_back({read_input(name, encoding), protect});
    if (detail::trim(documents.back().text).empty())
      warn(fmt::format("{} is empty, so the model learns nothing from it", name == "-" ? "standard input" : name));
  }
  return documents;
}

CompressOptions AnswerFlags::compress_options() const {
  CompressOptions options = cache.options();
  options.session.seed = generate.seed;
  options.session.cache_limit = cache_limit;
  options.enable_thinking = enable_thinking;
  options.system = system;
  options.answer_tokens = generate.max_new_tokens;
  return options;
}

void AnswerFlags::check_save_file(const Pipeline& pipeline, const AnyPress& bound, detail::Inputs inputs) const {
  if (save_file.empty()) return;
  for (const ContextFile& file : context_files) inputs.add(file.name);
  inputs.add(press.plugins.files).add(pipeline).add(bound).check_output(save_file);
}

AnyPress AnswerFlags::saved_press(const std::string& saved, const AnyPress& asked, const Model& loaded) const {
  const AnyPress stored = press.plugins.registry().make(saved);
  // A limit may have chosen the budget.
  const bool may_differ =
      cache_limit > 0 && stored && asked && stored->press_name() == asked->press_name() && stored->target();
  if (!press.spec.empty() && asked.spec() != saved && !(may_differ && asked.with(*stored->target()).spec() == saved))
    detail::fail("{} was saved with the press {}; leave out --press, or give that one", load_file, saved);
  if (cache.type != "auto") warn("a loaded cache keeps the type it was saved with, whatever --cache-dtype says");
  return bind_press(stored, loaded);
}

OrderedJson describe_cache(const Session& session, bool show_kept) {
  const CacheStats stats = session.stats();
  OrderedJson cache{{"entries", stats.entries},
                    {"bytes", stats.bytes},
                    {"shared_bytes", stats.shared_bytes},
                    {"uncompressed_bytes", stats.uncompressed_bytes},
                    {"peak_bytes", stats.peak_bytes},
                    {"press_state_bytes", stats.press_state_bytes},
                    {"compression_ratio", stats.compression_ratio()}};
  for (const Choice& choice : session.choices()) {
    cache["choices"].push_back(
        {{"tokens", choice.tokens},
         {"shrink", choice.shrink()},
         {"kept", choice.kept},
         {"cache_dtype", detail::name_of({choice.key_type, choice.value_type})},
         {"expected_kl", choice.expected_kl ? OrderedJson(*choice.expected_kl) : OrderedJson()}});
  }
  if (show_kept) cache["kept"] = session.kept();
  return cache;
}

OrderedJson describe_answer(const Answer& answer, bool show_kept) {
  const char* const reason_if_not_stopped = answer.cancelled ? "cancelled" : "length";
  return {{"text", answer.text},
          {"token_ids", answer.tokens},
          {"logprobs", answer.logprobs},
          {"finish_reason", answer.stopped ? "stop" : reason_if_not_stopped},
          {"cache", describe_cache(answer.session, show_kept)}};
}

void summarize_choices(std::span<const Choice> choices) {
  constexpr size_t most_lines = 8;
  if (choices.size() > most_lines) {
    Choice all;
    for (const Choice& choice : choices) {
      all.tokens += choice.tokens;
      all.bytes += choice.bytes;
      all.uncompressed_bytes += choice.uncompressed_bytes;
    }
    return note(
        fmt::format("auto made {} tokens in {} parts {:.1f} times smaller", all.tokens, choices.size(), all.shrink()));
  }
  for (const Choice& choice : choices) {
    note(fmt::format("auto kept {:.0f}% of {} tokens, most as {}: {:.1f} times smaller{}", 100 * choice.kept,
                     choice.tokens, detail::name_of({choice.key_type, choice.value_type}), choice.shrink(),
                     choice.expected_kl ? fmt::format(", with an expected KL of {:.2g}", *choice.expected_kl) : ""));
  }
}

void summarize_cache(std::string_view what, const CacheStats& stats) {
  note(fmt::format("{} tokens of {}, {:.0f}% evicted: the cache holds {} in place of {}", stats.tokens, what,
                   100 * stats.compression_ratio(), format_bytes(stats.bytes), format_bytes(stats.uncompressed_bytes)));
}

}  // namespace kvpress::cli
