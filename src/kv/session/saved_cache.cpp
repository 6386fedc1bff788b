#include <ATen/ATen.h>

#include <kvpress/core/safetensors.hpp>
#include <kvpress/ops/rows.hpp>

#include "cache/entries.hpp"
#include "core/fail.hpp"
#include "core/json.hpp"
#include "core/no_autograd.hpp"
#include "core/tensor_digest.hpp"
#include "ops/calibration.hpp"
#include "ops/type_names.hpp"
#include "session/grouped_rows.hpp"
#include "session/rounding_schedule.hpp"
#include "session/state.hpp"

// The format is described in docs/contributing/formats.md.
namespace kvpress {
namespace {

using detail::CachePart;
using detail::fail;
using detail::Field;
using detail::Hold;
using detail::SessionLayer;

constexpr std::string_view format_name = "kvpress-cache";
constexpr std::string_view format_version = "3";
constexpr std::array<std::string_view, 3> hold_names{"open", "pressed", "protected"};

std::string checksum(const Safetensors& file) {
  uint64_t state = 0;
  for (const auto& [key, value] : file.metadata) {
    if (key != "checksum") state = detail::digest(detail::digest(state, key), value);
  }
  return fmt::format("{:016x}", detail::digest(state, file.tensors));
}

/// The shape of the first layer, and then those that differ from it.
std::string fingerprint(const ModelInfo& model) {
  std::string shapes = std::to_string(model.layers.size());
  for (int64_t layer = 0; layer < std::ssize(model.layers); ++layer) {
    const HeadShape shape = model.shape_of(layer);
    if (layer > 0 && shape == model.shape_of(0)) continue;
    shapes += layer == 0 ? "x" : fmt::format(",{}=", layer);
    shapes += fmt::format("{}x{}x{}", shape.query_heads, shape.kv_heads, shape.head_dim);
  }
  return fmt::format("{}:{}", shapes, model.fingerprint ? model.fingerprint() : "");
}

std::string part_prefix(int64_t layer, size_t part) { return fmt::format("layers.{}.parts.{}", layer, part); }

std::string rounded_prefix(int64_t layer, size_t part) { return fmt::format("layers.{}.rounded.{}", layer, part); }

std::string calibration_name(int64_t layer, int64_t index) {
  return fmt::format("layers.{}.calibrations.{}", layer, index);
}

std::string plane_name(std::string_view prefix, size_t plane) {
  constexpr std::array fixed{"keys", "values", "positions"};
  if (plane < fixed.size()) return fmt::format("{}.{}", prefix, fixed[plane]);
  return fmt::format("{}.columns.{}", prefix, plane - fixed.size());
}

RowType read_row_type(const Field& name) {
  const std::optional<RowType> type = detail::row_type_named(name.text());
  if (!type) name.refuse("is unknown");
  return *type;
}

/// Only a rounded part is quantized, but for the grouped rows of older files.
RowFormat read_format(const Field& name, int64_t dim, bool is_rounded) {
  const RowFormat format{read_row_type(name), dim};
  if (is_rounded ? !format.quantized() : format.bits() < 4) name.refuse("is not a type for this kind of part");
  return format;
}

Safetensors read_verified(const std::filesystem::path& path, const ModelInfo& model) {
  const std::string name = path.string();
  if (!is_regular_file(path)) fail("there is no cache file {}", name);
  Safetensors file;
  try {
    file = read_safetensors(path);
  } catch (const InputError& error) {
    fail("the cache file is damaged or of another kind, and has no valid checksum: {}", error.what());
  }
  if (!file.metadata.contains("checksum")) fail("{} has no checksum: it is damaged, or not a saved cache", name);
  const bool intact = file.metadata["checksum"] == checksum(file);
  if (!intact) fail("{} is damaged: its checksum does not match", name);
  if (file.metadata["format"] != format_name) fail("{} is not a saved cache", name);
  if (const std::string& version = file.metadata["version"];
      version != format_version && version != "2" && version != "1") {
    fail("{} has format version {:?}, but this kvpress reads versions 1 to {}", name, file.metadata["version"],
         format_version);
  }
  if (file.metadata["fingerprint"] != fingerprint(model)) {
    fail("{} belongs to another model: its fingerprint differs from that of {}", name, model.name);
  }
  return file;
}

/// Kernels trust these, so a file with a valid checksum still may not break them.
bool positions_are_sound(const at::Tensor& positions, std::span<const int64_t> lengths, const detail::Coverage& range) {
  const auto* next = positions.const_data_ptr<int32_t>();
  for (const int64_t length : lengths) {
    const std::span head(next, length);
    next += length;
    if (head.empty()) continue;
    if (head.front() < range.first || head.back() >= range.end) return false;
    if (std::ranges::adjacent_find(head, std::greater_equal()) != head.end()) return false;
  }
  return true;
}

/// Rebuilds one layer of a session.
class LayerReader {
 public:
  LayerReader(Session::State& state, int64_t layer, Safetensors& file)
      : state_(state), own_(state.layers[layer]), layer_(layer), dim_(own_.shape().head_dim), file_(file) {}

  /// Version 1 has all entries in one part, of the cache's type.
  void read_single_part(const Field& entry, const Field& type) {
    const int64_t tokens = state_.cursor.tokens_seen;
    CachePart part = read_plain_part(entry, type, fmt::format("layers.{}", layer_), {.end = tokens, .tokens = tokens});
    if (tokens > 0) own_.cache.add_sealed(std::move(part), Hold::open);
  }

  void read_parts(const Field& entry) {
    own_.cache.set_lowest_rope_position(entry["lowest_rope_position"].integer(0, state_.cursor.tokens_seen));
    const std::vector<Field> parts = entry["parts"].items();
    int64_t unprotected_end = 0;
    for (size_t i = 0; i < parts.size(); ++i) {
      const Field& part = parts[i];
      const bool is_tail = i + 1 == parts.size() && part["hold"].text() == "tail";
      const auto* const hold = std::ranges::find(hold_names, part["hold"].text());
      if (!is_tail && hold == hold_names.end()) part["hold"].refuse("is unknown");
      const bool is_protected = part["hold"].text() == "protected";

      detail::Coverage coverage{
          .first = part["first"].integer(is_protected ? 0 : unprotected_end, state_.cursor.tokens_seen)};
      coverage.end = part["end"].integer(coverage.first + 1, state_.cursor.tokens_seen);
      coverage.tokens = part["tokens"].integer(1, coverage.end - coverage.first);
      if (!is_protected) unprotected_end = coverage.end;
      CachePart rows = read_plain_part(part, part["type"], part_prefix(layer_, i), coverage);
      // A quantized cache's newest entries have the type of the model that saved it, which may not be this one's.
      const bool goes_on = is_tail && rows.format() == own_.exact_format();
      if (is_tail && !goes_on && !state_.settings.is_quantized())
        part["type"].refuse("is not that of the cache's newest entries");
      if (goes_on) {
        own_.cache.tail() = std::move(rows);
      } else {
        own_.cache.add_sealed(std::move(rows), is_tail ? Hold::open : static_cast<Hold>(hold - hold_names.begin()));
      }
    }
  }

  void read_rounded_parts(const Field& entry) {
    const std::vector<Field> parts = entry["rounded"].items();
    if (!parts.empty() && has_unpacked_) entry["rounded"].refuse("cannot go with other parts that are quantized");
    const int64_t until = entry["rounded_until"].integer(0, state_.cursor.tokens_seen);
    const int64_t horizon = entry["horizon"].integer(0, parts.empty() ? 0 : until + 2 * detail::calibrated_tokens);
    if (!has_unpacked_) own_.cache.set_progress({until, horizon});
    std::vector<std::shared_ptr<const at::Tensor>> calibrations;
    for (size_t i = 0; i < parts.size(); ++i) {
      const Field& part = parts[i];
      // It is the part before's, or the next.
      const int64_t known = std::ssize(calibrations);
      if (part["calibration"].integer(std::max<int64_t>(0, known - 1), known) == known)
        calibrations.push_back(read_calibration(part["calibration"], known));
      detail::Coverage coverage{.first = part["first"].integer(0, until)};
      coverage.end = part["end"].integer(coverage.first + 1, until);
      coverage.tokens = coverage.end - coverage.first;
      const std::array formats{read_format(part["type"], dim_, /*is_rounded=*/true),
                               read_format(part["value_type"], dim_, /*is_rounded=*/true)};
      CachePart rows = read_part(part, rounded_prefix(layer_, i), formats, coverage);
      rows.set_calibration(calibrations.back(), formats[CachePart::values]);
      own_.cache.add_rounded(std::move(rows));
    }
    if (!parts.empty() && holds_an_entry_twice()) entry["rounded"].refuse("has an entry that another part has too");
  }

  void read_press_state(const Field& counters) {
    for (const auto& counter : counters.json().items())
      own_.press_state.counter(counter.key()) = counters[counter.key()].integer(-(int64_t{1} << 53), int64_t{1} << 53);
    const std::string prefix = fmt::format("layers.{}.state.", layer_);
    for (auto it = file_.tensors.lower_bound(prefix); it != file_.tensors.end() && it->first.starts_with(prefix); ++it)
      own_.press_state.set(it->first.substr(prefix.size()), own_copy(it->second));
    const at::Tensor energy = own_.press_state.tensor(std::string(detail::query_energy_name));
    const std::array shape{own_.heads(), dim_};
    if (energy.defined() && (energy.sizes() != at::IntArrayRef(shape) || energy.scalar_type() != at::kFloat))
      counters.refuse(fmt::format("does not agree with the tensor {}{}", prefix, detail::query_energy_name));
  }

 private:
  std::shared_ptr<const at::Tensor> read_calibration(const Field& field, int64_t index) const {
    const auto found = file_.tensors.find(calibration_name(layer_, index));
    const std::array<int64_t, 3> shape{own_.heads(), ops::calibration_rows, dim_};
    if (found == file_.tensors.end() || found->second.sizes() != at::IntArrayRef(shape) ||
        found->second.scalar_type() != at::kBFloat16 || !found->second.isfinite().all().item<bool>() ||
        (found->second.select(1, ops::key_balance) == 0).any().item<bool>()) {
      field.refuse(fmt::format("does not agree with the tensor {}", calibration_name(layer_, index)));
    }
    return std::make_shared<const at::Tensor>(own_copy(found->second));
  }

  bool holds_an_entry_twice() const {
    std::vector<at::Tensor> ids;
    for (CachePart* const part : own_.cache.parts()) ids.push_back(detail::list_entries(*part).ids);
    return (std::get<0>(at::cat(ids).sort()).diff() == 0).any().item<bool>();
  }

  /// The file is only mapped, and may be replaced.
  at::Tensor own_copy(const at::Tensor& tensor) const {
    return tensor.to(own_.info().device, tensor.scalar_type(), /*non_blocking=*/false, /*copy=*/true);
  }

  /// Grouped rows are unpacked to the type of new entries, and stay so: rounding them again would lose more.
  CachePart read_plain_part(const Field& entry, const Field& type, const std::string& prefix,
                            detail::Coverage coverage) {
    const RowFormat format = read_format(type, dim_, /*is_rounded=*/false);
    if (!format.quantized()) return read_part(entry, prefix, {format, format}, coverage);
    for (const size_t plane : {CachePart::keys, CachePart::values}) {
      at::Tensor& rows = file_.tensors[plane_name(prefix, plane)];
      if (!rows.defined() || rows.scalar_type() != at::kByte || rows.dim() != 2 ||
          rows.size(1) != detail::grouped_row_bytes(format)) {
        entry.refuse(fmt::format("does not agree with the tensor {}", plane_name(prefix, plane)));
      }
      rows = ops::encode_rows(detail::unpack_grouped_rows(rows, format), own_.exact_format());
    }
    has_unpacked_ = true;
    own_.cache.set_progress({.until = state_.cursor.tokens_seen});
    CachePart part = read_part(entry, prefix, {own_.exact_format(), own_.exact_format()}, coverage);
    for (const size_t plane : {CachePart::keys, CachePart::values}) file_.tensors.erase(plane_name(prefix, plane));
    return part;
  }

  /// `formats` are the keys' and the values'.
  CachePart read_part(const Field& entry, const std::string& prefix, std::array<RowFormat, 2> formats,
                      detail::Coverage coverage) {
    std::vector<int64_t> lengths;
    for (const Field& length : entry["lengths"].items())
      lengths.push_back(length.integer(0, coverage.end - coverage.first));
    if (std::ssize(lengths) != own_.heads()) entry["lengths"].refuse("must have one number for each head");
    std::vector<std::string> columns;
    for (const Field& column : entry["columns"].items()) columns.push_back(column.text());

    std::vector<at::Tensor> planes;
    for (size_t plane = 0; plane < CachePart::first_column + columns.size(); ++plane) {
      const auto found = file_.tensors.find(plane_name(prefix, plane));
      const at::Tensor like = plane < CachePart::positions
                                  ? ops::empty_rows(0, formats[plane], at::kCPU)
                                  : at::empty({0}, plane == CachePart::positions ? at::kInt : at::kFloat);
      std::vector<int64_t> shape = like.sizes().vec();
      shape[0] = std::reduce(lengths.begin(), lengths.end());
      if (found == file_.tensors.end() || found->second.sizes() != shape || found->second.dtype() != like.dtype() ||
          (plane == CachePart::positions && !positions_are_sound(found->second, lengths, coverage))) {
        entry.refuse(fmt::format("does not agree with the tensor {}", plane_name(prefix, plane)));
      }
      if (plane == CachePart::positions) coverage = detail::with_gaps(coverage, found->second, lengths);
      planes.push_back(own_copy(found->second));
    }
    return {formats[CachePart::keys], std::move(planes), std::move(columns), lengths, coverage, state_.meter};
  }

  Session::State& state_;
  SessionLayer& own_;
  int64_t layer_;
  int64_t dim_;
  Safetensors& file_;
  bool has_unpacked_ = false;
};

detail::OrderedJson write_choice(const Choice& choice) {
  detail::OrderedJson fields{{"tokens", choice.tokens},
                             {"bytes", choice.bytes},
                             {"uncompressed_bytes", choice.uncompressed_bytes},
                             {"kept", choice.kept},
                             {"key_type", detail::name_of(choice.key_type)},
                             {"value_type", detail::name_of(choice.value_type)}};
  if (choice.expected_kl) fields["expected_kl"] = *choice.expected_kl;
  return fields;
}

Choice read_choice(const Field& entry) {
  return {.tokens = entry["tokens"].integer(1),
          .bytes = entry["bytes"].integer(1),
          .uncompressed_bytes = entry["uncompressed_bytes"].integer(1),
          .kept = entry["kept"].number(),
          .key_type = read_row_type(entry["key_type"]),
          .value_type = read_row_type(entry["value_type"]),
          .expected_kl = entry["expected_kl"] ? std::optional(entry["expected_kl"].number()) : std::nullopt};
}

/// Their entries must be all there, as the last part of each layer that is pressed. Another press has no use for them.
void read_waiting(const Field& tokens, Session::State& state) {
  if (!state.settings.traits.schedule.tends_chats) return;
  for (const Field& token : tokens.items())
    state.cursor.waiting.push_back(static_cast<TokenId>(token.integer(0, detail::FedTokens::highest_token)));
  const int64_t count = std::ssize(state.cursor.waiting);
  for (const SessionLayer& layer : state.layers) {
    int64_t entries = 0;
    for (const auto& [rows, hold] : layer.cache.sealed()) entries += hold == Hold::open ? rows.entries() : 0;
    if (count > 0 && layer.is_pressed() && entries != count * layer.heads())
      tokens.refuse("does not agree with the open parts");
  }
}

/// Adds the layer's tensors to `contents`, and returns the rest.
detail::OrderedJson write_layer(const SessionLayer& own, int64_t layer, Safetensors& contents) {
  const auto write_rows = [&](const CachePart& part, const std::string& prefix) {
    for (size_t plane = 0; plane < CachePart::first_column + part.columns().size(); ++plane)
      contents.tensors[plane_name(prefix, plane)] = part.packed(plane).cpu();
    return detail::OrderedJson{{"type", detail::name_of(part.format().type)},
                               {"first", part.coverage().first},
                               {"end", part.coverage().end},
                               {"lengths", part.lengths()},
                               {"columns", part.columns()}};
  };
  detail::OrderedJson rounded = detail::OrderedJson::array();
  const at::Tensor* calibration = nullptr;
  for (int64_t calibrations = 0; const CachePart& part : own.cache.rounded()) {
    if (part.calibration().get() != calibration)
      contents.tensors[calibration_name(layer, calibrations++)] = part.calibration()->cpu();
    calibration = part.calibration().get();
    rounded.push_back(write_rows(part, rounded_prefix(layer, rounded.size())));
    rounded.back().update(
        {{"value_type", detail::name_of(part.value_format().type)}, {"calibration", calibrations - 1}});
  }
  detail::OrderedJson parts = detail::OrderedJson::array();
  const auto write_part = [&](const CachePart& part, std::string_view hold) {
    parts.push_back(write_rows(part, part_prefix(layer, parts.size())));
    parts.back().update({{"hold", hold}, {"tokens", part.coverage().tokens}});
  };
  for (const auto& [rows, hold] : own.cache.sealed()) write_part(rows, hold_names[static_cast<size_t>(hold)]);
  if (own.cache.tail().coverage().tokens > 0) write_part(own.cache.tail(), "tail");
  for (const auto& [name, tensor] : own.press_state.tensors())
    contents.tensors[fmt::format("layers.{}.state.{}", layer, name)] = tensor;
  return {{"parts", parts},
          {"rounded", rounded},
          {"rounded_until", own.cache.progress().until},
          {"horizon", own.cache.progress().horizon},
          {"lowest_rope_position", own.cache.lowest_rope_position()},
          {"counters", own.press_state.counters()}};
}

}  // namespace

void Session::save(const std::filesystem::path& file, const std::map<std::string, std::string>& notes) const {
  const State& state = usable();
  state.check_between_spans("it is saved");
  Safetensors contents;
  detail::OrderedJson layers = detail::OrderedJson::array();
  for (int64_t layer = 0; layer < std::ssize(state.layers); ++layer)
    layers.push_back(write_layer(state.layers[layer], layer, contents));
  detail::OrderedJson choices = detail::OrderedJson::array();
  for (const Choice& choice : state.remarks.choices) choices.push_back(write_choice(choice));
  const detail::OrderedJson session{{"press", state.settings.press.spec()},
                                    {"cache_type", detail::name_of(state.settings.cache_type().keys)},
                                    {"value_type", detail::name_of(state.settings.cache_type().values)},
                                    {"tokens_seen", state.cursor.tokens_seen},
                                    {"protected_tokens", state.settings.options.protected_tokens},
                                    {"seed", state.settings.options.seed},
                                    {"long_rope", state.cursor.long_range},
                                    {"fed", state.cursor.fed.json()},
                                    {"waiting", state.cursor.waiting},
                                    {"layers", layers},
                                    {"choices", choices},
                                    {"warnings", state.remarks.warnings},
                                    {"notes", notes}};
  contents.metadata = {{"format", std::string(format_name)},
                       {"version", std::string(format_version)},
                       {"fingerprint", fingerprint(state.model())},
                       {"session", detail::dump(session)}};
  contents.metadata["checksum"] = checksum(contents);
  write_safetensors(file, contents, /*is_private=*/true);
}

Session Session::load(const std::filesystem::path& file, std::shared_ptr<const ModelInfo> model,
                      const std::function<AnyPress(const std::string&)>& make_press,
                      std::map<std::string, std::string>* notes) {
  const detail::NoAutograd no_autograd;
  Safetensors contents = read_verified(file, *model);
  const detail::Json document = detail::parse_json(contents.metadata["session"], file.string());
  const Field session(document, file);
  if (!session["seed"].json().is_number_unsigned()) session["seed"].refuse("must be a whole number");
  const bool is_current = contents.metadata["version"] == format_version;
  SessionOptions options{.cache_type = read_row_type(session["cache_type"]),
                         .protected_tokens = session["protected_tokens"].integer(0),
                         .seed = session["seed"].json().get<uint64_t>()};
  if (is_current && session["value_type"].text() != session["cache_type"].text())
    options.value_type = read_row_type(session["value_type"]);

  auto state =
      std::make_shared<State>(detail::SessionSettings(std::move(model), make_press(session["press"].text()), options));
  state->cursor.tokens_seen = session["tokens_seen"].integer(0);
  state->cursor.long_range = session["long_rope"].flag_or(false) && state->model().long_rope;
  state->cursor.fed = detail::FedTokens(session["fed"]);
  const std::vector<Field> layers = session["layers"].items();
  if (layers.size() != state->layers.size()) session["layers"].refuse("must have an entry for each layer");
  for (int64_t layer = 0; layer < std::ssize(layers); ++layer) {
    LayerReader reader(*state, layer, contents);
    if (contents.metadata["version"] == "1") {
      reader.read_single_part(layers[layer], session["cache_type"]);
    } else {
      reader.read_parts(layers[layer]);
    }
    if (is_current) reader.read_rounded_parts(layers[layer]);
    reader.read_press_state(layers[layer]["counters"]);
  }
  if (session["waiting"]) read_waiting(session["waiting"], *state);
  state->meter.set_peak(state->meter.held());
  if (session["choices"]) {
    for (const Field& choice : session["choices"].items()) state->remarks.choices.push_back(read_choice(choice));
  }
  if (session["warnings"]) {
    for (const Field& warning : session["warnings"].items()) state->remarks.warn(warning.text());
  }
  if (notes != nullptr) {
    for (const auto& note : session["notes"].json().items()) (*notes)[note.key()] = session["notes"][note.key()].text();
  }
  return Session(std::move(state));
}

}  // namespace kvpress
