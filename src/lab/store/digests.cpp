#include "store/digests.hpp"

#include <fmt/format.h>

#include <kvpress/press/registry.hpp>

#include "core/files.hpp"
#include "core/hash.hpp"
#include "press/asset_watch.hpp"
#include "store/stored_specs.hpp"
#include "text/regex.hpp"
#include "text/tokenizer_document.hpp"

namespace kvpress::detail {
namespace {

constexpr int64_t max_file_bytes = int64_t{16} << 30;

std::string hex_digest(std::string_view bytes) { return fmt::format("{:016x}", digest(0, bytes)); }

/// Llama 3.2's template and others state today's date, and a run must be able to resume tomorrow.
std::string without_dates(std::string_view text) {
  constexpr std::string_view month = "(Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)[a-z]{0,6}";
  constexpr std::string_view weekday = "((Mon|Tue|Wed|Thu|Fri|Sat|Sun)[a-z]{0,6},? )?";
  static const Regex date(fmt::format(
      R"({0}(\d{{4}}-\d\d-\d\d|\d\d? {1} \d{{4}}|{1} \d\d?, \d{{4}})([ T]\d\d:\d\d(:\d\d)?)?)", weekday, month));
  std::string rest;
  date.split(text, [&](std::string_view piece, bool is_date) { rest += is_date ? "DATE" : piece; });
  return rest;
}

std::string rendered_probe(const ChatTemplate& chat, const ChatOptions& options) {
  // Its spaces show whether the template trims the message.
  const PromptFrame frame = chat.frame("\n A first line.\n\nAnd a second. ", options);
  return without_dates(dump({frame.context, frame.after_question}));
}

/// The names of the presses in a spec, or its strings.
std::vector<std::string> texts_in(const AnyPress& press, SpecNode::Kind kind) {
  const std::string spec = press.spec();
  const SpecNode root = parse_spec(spec);
  std::vector<std::string> texts;
  for (const SpecNode* const node : nodes_of(root)) {
    if (node->kind == kind) texts.push_back(node->text);
  }
  return texts;
}

}  // namespace

std::vector<std::filesystem::path> asset_files(const AnyPress& press) {
  std::vector<std::filesystem::path> files;
  for (const std::filesystem::path place : texts_in(press, SpecNode::string)) {
    std::error_code error;  // Most strings in a spec are not paths.
    if (is_regular_file(place, error)) files.push_back(place);
    for (const std::filesystem::path& file : std::filesystem::directory_iterator(place, error)) {
      if (file.extension() == ".safetensors" || file.filename() == "adapter_config.json") files.push_back(file);
    }
  }
  return files;
}

OrderedJson model_digests(const Pipeline& pipeline, const std::optional<ChatOptions>& chat) {
  const Model& model = pipeline.model();
  const std::span<const TokenId> stop_tokens = model.stop_tokens();
  const Json tokenizer = read_tokenizer_document(tokenizer_file(model.folder()));
  return {{"weights", model.info()->fingerprint()},
          {"dtype", c10::toString(model.info()->dtype)},
          {"max_positions", model.info()->max_positions},
          {"stop_tokens", std::set(stop_tokens.begin(), stop_tokens.end())},
          // Parsed, so that the file's layout does not count.
          {"tokenizer", hex_digest(tokenizer.dump(-1, ' ', false, Json::error_handler_t::replace))},
          {"chat_template", hex_digest(chat ? rendered_probe(pipeline.chat(), *chat) : pipeline.chat().bos_token())}};
}

PressFiles::PressFiles(std::span<const std::string> plugins) {
  for (const std::string& plugin : plugins) {
    Registry own;
    own.load_plugin(plugin);
    for (const PressDescription& press : own.describe()) plugin_by_press_[press.name] = plugin;
  }
}

OrderedJson PressFiles::settings_of(const AnyPress& press, const ModelInfo& model) {
  OrderedJson settings = named_by(press);
  if (!press) return settings;
  for (const auto& [name, file] : loaded_assets(*press, model)) settings["digests"]["asset " + name] = digest_of(file);
  return settings;
}

OrderedJson PressFiles::named_by(const AnyPress& press) {
  OrderedJson settings{{"plugins", OrderedJson::array()}, {"digests", OrderedJson::object()}};
  for (const std::string& name : texts_in(press, SpecNode::call)) add_plugin_of(name, settings);
  for (const std::filesystem::path& file : asset_files(press))
    settings["digests"]["asset " + file.lexically_normal().string()] = digest_of(file);
  return settings;
}

void PressFiles::add_plugin_of(const std::string& press, OrderedJson& settings) {
  const auto found = plugin_by_press_.find(press);
  if (found == plugin_by_press_.end()) return;
  const OrderedJson plugin = found->second;
  OrderedJson& plugins = settings["plugins"];
  if (std::find(plugins.begin(), plugins.end(), plugin) == plugins.end()) plugins.push_back(plugin);
  // By the press's name and not the path, as a plugin may move.
  settings["digests"]["plugin of " + press] = digest_of(found->second);
}

const std::string& PressFiles::digest_of(const std::filesystem::path& file) {
  if (!digests_.contains(file)) digests_.emplace(file, hex_digest(read_bytes(file, max_file_bytes)));
  return digests_.at(file);
}

}  // namespace kvpress::detail
