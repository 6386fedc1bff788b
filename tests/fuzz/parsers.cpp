// libFuzzer targets for the parsers. KVPRESS_FUZZ_TARGET picks one; scripts/fuzz builds and runs them.
#include <unistd.h>

#include <fstream>
#include <kvpress/core/safetensors.hpp>
#include <kvpress/model/model.hpp>
#include <kvpress/presses/builtin.hpp>
#include <kvpress/text/chat_template.hpp>
#include <kvpress/text/text_file.hpp>
#include <kvpress/text/tokenizer.hpp>

#include "data/records.hpp"
#include "data/words.hpp"

namespace {

using namespace kvpress;

std::filesystem::path as_file(std::string_view bytes) {
  std::filesystem::path path = std::filesystem::temp_directory_path() / ("kvpress-fuzz-" + std::to_string(getpid()));
  std::ofstream(path, std::ios::binary) << bytes;
  return path;
}

void fuzz_spec(std::string_view bytes) {
  const std::string spec = make_press(bytes).spec();
  try {
    if (make_press(spec).spec() == spec) return;
  } catch (const InputError& error) {
    // Filling in the defaults may take a spec past its limits.
    if (std::string_view(error.what()).starts_with("a press spec may be")) return;
  }
  throw std::logic_error("this does not read back: " + spec);
}

void fuzz_safetensors(std::string_view bytes) {
  for (const auto& entry : read_safetensors(as_file(bytes)).tensors) entry.second.clone();
}

/// A tokenizer.json, then a NUL, then a text.
void fuzz_tokenizer(std::string_view bytes) {
  const size_t split = std::min(bytes.find('\0'), bytes.size());
  const Tokenizer tokenizer = Tokenizer::load(as_file(bytes.substr(0, split)));
  tokenizer.decode(tokenizer.encode(bytes.substr(split)));
}

void fuzz_gguf(std::string_view bytes) {
  const std::filesystem::path file = as_file(bytes);
  try {
    const Tokenizer tokenizer = Tokenizer::load(file);
    tokenizer.decode(tokenizer.encode("The é <|im_end|> 12"));
    ChatTemplate::load(file).frame("text");
  } catch (const InputError&) {  // NOLINT(bugprone-empty-catch): a model needs neither.
  }
  const Model model = Model::load(file);
  Session session(model.info());
  model.forward(session, std::vector<TokenId>{0, 0}, Phase::context);
}

void fuzz_template(std::string_view bytes) {
  ChatTemplate::parse(decode_text(bytes, "input"), "<s>").frame("é <think>x</think>");
}

void fuzz_records(std::string_view bytes) {
  for (const kvpress::detail::Record& record : kvpress::detail::read_records(as_file(bytes))) {
    for (const auto& cell : record.fields) {
      for (const std::string& text : kvpress::detail::as_texts(cell)) kvpress::detail::Words(text).hold(text);
    }
  }
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const char* data, size_t size) {  // NOLINT(readability-identifier-naming)
  static const auto target =
      std::map<std::string, void (*)(std::string_view)>{{"spec", fuzz_spec},         {"safetensors", fuzz_safetensors},
                                                        {"gguf", fuzz_gguf},         {"tokenizer", fuzz_tokenizer},
                                                        {"template", fuzz_template}, {"csv", fuzz_records}}
          .at(std::getenv("KVPRESS_FUZZ_TARGET"));
  try {
    target({data, size});
  } catch (const InputError&) {
    return 0;  // The one right way to refuse. Any other exception is a finding.
  }
  return 0;
}
