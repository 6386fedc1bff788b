#pragma once

#include <kvpress/pipeline/pipeline.hpp>

// What a saved cache holds besides its session. docs/formats.md describes it.
namespace kvpress::detail {

using Notes = std::map<std::string, std::string>;

/// Only a saved conversation has this note.
constexpr const char* conversation_note = "conversation";

inline Notes notes_of(const Context& context) {
  return {{"enable_thinking", context.enable_thinking ? "true" : "false"},
          {"added_tokens", std::to_string(context.added_tokens)},
          {"system", context.system}};
}

inline Context context_from(Session session, Notes& notes) {
  return {.session = std::move(session),
          .enable_thinking = notes["enable_thinking"] == "true",
          .added_tokens = std::strtoll(notes["added_tokens"].c_str(), nullptr, 10),
          .system = notes["system"]};
}

}  // namespace kvpress::detail
