#include "store/inputs.hpp"

#include "core/draft.hpp"
#include "core/fail.hpp"
#include "store/digests.hpp"

namespace kvpress::detail {

Inputs& Inputs::add(const std::string& file) {
  if (!file.empty()) files_.emplace_back(file == "-" ? "/dev/stdin" : file);
  return *this;
}

Inputs& Inputs::add(std::span<const std::string> files) {
  for (const std::string& file : files) add(file);
  return *this;
}

Inputs& Inputs::add(const Pipeline& pipeline) {
  add(pipeline.prompt_options().chat_template.string());
  // People keep other files beside a checkpoint, and may write those again.
  constexpr std::array prefixes{"config.",   "generation_config.",  "model.safetensors", "model-0",
                                "tokenizer", "special_tokens_map.", "chat_template."};
  const std::filesystem::path& model = pipeline.model().folder();
  if (!is_directory(model)) return add(model.string());
  for (const std::filesystem::directory_entry& entry : std::filesystem::directory_iterator(model)) {
    const std::string name = entry.path().filename();
    if (std::ranges::any_of(prefixes, [&](const char* prefix) { return name.starts_with(prefix); }))
      files_.push_back(entry.path());
  }
  return *this;
}

Inputs& Inputs::add(const AnyPress& press) {
  std::ranges::move(asset_files(press), std::back_inserter(files_));
  return *this;
}

void Inputs::check_output(const std::filesystem::path& output) const {
  for (const std::filesystem::path& input : files_) {
    if (std::error_code missing; equivalent(input, output, missing))
      fail("the output {} would overwrite the input {}", output.string(), input.string());
  }
  const Draft trial(output);
}

}  // namespace kvpress::detail
