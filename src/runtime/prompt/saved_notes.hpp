#pragma once

#include <kvpress/pipeline/pipeline.hpp>

// What a saved cache holds besides its session. docs/contributing/formats.md describes it.
namespace kvpress::detail {

using Notes = std::map<std::string, std::string>;

/// Only a saved conversation has this note.
constexpr const char* conversation_note = "conversation";

PromptDigests digests_of(const Tokenizer& tokenizer, const ChatTemplate& chat);

/// What contexts and conversations have in common.
Notes prompt_notes(bool enable_thinking, const std::string& system, const PromptDigests& digests);
Notes notes_of(const Context& context);

struct SavedCache {
  Session session;
  Notes notes;

  /// Throws if the file is of another model, tokenizer or template. `make_press` may be empty.
  static SavedCache load(const Pipeline& pipeline, const std::filesystem::path& file,
                         const std::function<AnyPress(const std::string& spec)>& make_press);
  Context as_context() &&;
};

}  // namespace kvpress::detail
