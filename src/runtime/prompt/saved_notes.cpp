#include "prompt/saved_notes.hpp"

#include <kvpress/presses/builtin.hpp>

#include "core/fail.hpp"
#include "core/hash.hpp"
#include "text/unicode.hpp"

namespace kvpress::detail {
namespace {

constexpr const char* tokenizer_note = "tokenizer_digest";
constexpr const char* template_note = "template_digest";

}  // namespace

PromptDigests digests_of(const Tokenizer& tokenizer, const ChatTemplate& chat) {
  // Editors change these, and Jinja reads them alike.
  std::string source = replace_all(chat.source(), "\r\n", "\n");
  if (source.ends_with('\n')) source.pop_back();
  return {fmt::format("{:016x}", tokenizer.digest()),
          fmt::format("{:016x}", digest(digest(digest(0, source), chat.bos_token()), chat.eos_token()))};
}

Notes prompt_notes(bool enable_thinking, const std::string& system, const PromptDigests& digests) {
  return {{"enable_thinking", enable_thinking ? "true" : "false"},
          {"system", system},
          {tokenizer_note, digests.tokenizer},
          {template_note, digests.chat_template}};
}

Notes notes_of(const Context& context) {
  Notes notes = prompt_notes(context.enable_thinking, context.system, context.digests);
  notes["added_tokens"] = std::to_string(context.added_tokens);
  return notes;
}

SavedCache SavedCache::load(const Pipeline& pipeline, const std::filesystem::path& file,
                            const std::function<AnyPress(const std::string&)>& make_press) {
  const auto make = [&](const std::string& spec) { return make_press ? make_press(spec) : kvpress::make_press(spec); };
  Notes notes;
  Session session = Session::load(file, pipeline.model().info(), make, &notes);
  const auto check = [&](const char* note, const std::string& own, std::string_view what) {
    if (notes[note].empty() || notes[note] == own) return;
    fail("{} was saved with another {}; load it with that one, or compress the text again", file.string(), what);
  };
  check(tokenizer_note, pipeline.digests().tokenizer, "tokenizer");
  check(template_note, pipeline.digests().chat_template, "chat template");
  return {std::move(session), std::move(notes)};
}

Context SavedCache::as_context() && {
  return {.session = std::move(session),
          .enable_thinking = notes["enable_thinking"] == "true",
          .added_tokens = std::strtoll(notes["added_tokens"].c_str(), nullptr, 10),
          .system = notes["system"],
          .digests = {notes[tokenizer_note], notes[template_note]}};
}

}  // namespace kvpress::detail
