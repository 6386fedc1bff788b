#include <ATen/ATen.h>

#include <kvpress/core/safetensors.hpp>
#include <kvpress/ops/rows.hpp>

#include "core/fail.hpp"
#include "core/json.hpp"
#include "core/no_autograd.hpp"
#include "core/tensor_digest.hpp"
#include "session/state.hpp"

// The format is described in docs/formats.md.
namespace kvpress {
namespace {

using detail::fail;
using detail::Field;
using detail::LayerCache;

constexpr std::string_view format_name = "kvpress-cache";
constexpr std::string_view format_version = "1";
constexpr std::array<std::string_view, 5> type_names{"float32", "bfloat16", "float16", "int8", "int4"};

std::string checksum(const Safetensors& file) {
  uint64_t state = 0;
  for (const auto& [key, value] : file.metadata) {
    if (key != "checksum") state = detail::digest(detail::digest(state, key), value);
  }
  return fmt::format("{:016x}", detail::digest(state, file.tensors));
}

std::string fingerprint(const ModelInfo& model) {
  return fmt::format("{}x{}x{}x{}:{}", model.layers.size(), model.query_heads, model.kv_heads, model.head_dim,
                     model.fingerprint ? model.fingerprint() : "");
}

std::string plane_name(int64_t layer, size_t plane) {
  constexpr std::array fixed{"keys", "values", "positions"};
  if (plane < fixed.size()) return fmt::format("layers.{}.{}", layer, fixed[plane]);
  return fmt::format("layers.{}.columns.{}", layer, plane - fixed.size());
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
  if (file.metadata["version"] != format_version) {
    fail("{} has format version {:?}, but this kvpress reads version {}", name, file.metadata["version"],
         format_version);
  }
  if (file.metadata["fingerprint"] != fingerprint(model)) {
    fail("{} belongs to another model: its fingerprint differs from that of {}", name, model.name);
  }
  return file;
}

/// Kernels trust these, so a file with a valid checksum still may not break them.
bool positions_are_sound(const at::Tensor& positions, std::span<const int64_t> lengths, int64_t tokens_seen) {
  const auto* next = positions.const_data_ptr<int32_t>();
  return std::ranges::all_of(lengths, [&](int64_t length) {
    const std::span head(std::exchange(next, next + length), length);
    return head.empty() || (head.front() >= 0 && head.back() < tokens_seen &&
                            std::ranges::adjacent_find(head, std::greater_equal()) == head.end());
  });
}

/// How many of the newest tokens all heads hold. `positions` are sound.
int64_t unbroken_tail(const at::Tensor& positions, std::span<const int64_t> lengths, int64_t tokens_seen) {
  const auto* end = positions.const_data_ptr<int32_t>();
  int64_t shortest = tokens_seen;
  for (const int64_t length : lengths) {
    end += length;
    int64_t run = 0;
    while (run < length && end[-1 - run] == tokens_seen - 1 - run) ++run;
    shortest = std::min(shortest, run);
  }
  return shortest;
}

void restore_layer(Session::State& state, int64_t layer, const Field& entry, const Safetensors& file) {
  Session::State::LayerState& own = state.layers[layer];
  std::vector<int64_t> lengths;
  for (const Field& length : entry["lengths"].items()) lengths.push_back(length.integer(0, state.tokens_seen));
  if (std::ssize(lengths) != own.cache.heads()) entry["lengths"].refuse("must have one number for each head");
  std::vector<std::string> columns;
  for (const Field& column : entry["columns"].items()) columns.push_back(column.text());

  std::vector<at::Tensor> planes;
  for (size_t plane = 0; plane < LayerCache::first_column + columns.size(); ++plane) {
    const auto found = file.tensors.find(plane_name(layer, plane));
    const at::Tensor like = plane < LayerCache::first_column ? own.cache.plane(plane) : at::empty({0}, at::kFloat);
    std::vector<int64_t> shape = like.sizes().vec();
    shape[0] = std::reduce(lengths.begin(), lengths.end());
    if (found == file.tensors.end() || found->second.sizes() != shape || found->second.dtype() != like.dtype() ||
        (plane == LayerCache::positions && !positions_are_sound(found->second, lengths, state.tokens_seen))) {
      entry.refuse(fmt::format("does not agree with the tensor {}", plane_name(layer, plane)));
    }
    planes.push_back(found->second.to(own.cache.device()));
  }
  const at::Tensor& positions = file.tensors.at(plane_name(layer, LayerCache::positions));
  own.cache = LayerCache(own.cache.format(), std::move(planes), std::move(columns), lengths,
                         unbroken_tail(positions, lengths, state.tokens_seen));
  const int64_t protected_tokens = std::min(state.options.protected_tokens, state.tokens_seen);
  own.protected_gone = protected_tokens - (positions.narrow(0, 0, lengths[0]) < protected_tokens).sum().item<int64_t>();

  for (const auto& counter : entry["counters"].json().items()) {
    own.press_state.counter(counter.key()) =
        entry["counters"][counter.key()].integer(-(int64_t{1} << 53), int64_t{1} << 53);
  }
  const std::string prefix = fmt::format("layers.{}.state.", layer);
  for (auto it = file.tensors.lower_bound(prefix); it != file.tensors.end() && it->first.starts_with(prefix); ++it) {
    own.press_state.set(it->first.substr(prefix.size()), it->second.clone().to(own.cache.device()));
  }
  state.count_bytes(layer);
}

}  // namespace

void Session::save(const std::filesystem::path& file, const std::map<std::string, std::string>& notes) const {
  const State& state = usable();
  state.check_room(0, Phase::question);
  Safetensors contents;
  detail::OrderedJson layers = detail::OrderedJson::array();
  for (int64_t layer = 0; layer < std::ssize(state.layers); ++layer) {
    const LayerCache& cache = state.layers[layer].cache;
    const PressState& press_state = state.layers[layer].press_state;
    for (size_t plane = 0; plane < LayerCache::first_column + cache.columns().size(); ++plane) {
      contents.tensors[plane_name(layer, plane)] = cache.packed(plane).cpu();
    }
    for (const auto& [name, tensor] : press_state.tensors()) {
      contents.tensors[fmt::format("layers.{}.state.{}", layer, name)] = tensor;
    }
    std::vector<int64_t> lengths;
    for (const ops::Segment& head : cache.segments()) lengths.push_back(head.length);
    layers.push_back({{"lengths", lengths}, {"columns", cache.columns()}, {"counters", press_state.counters()}});
  }
  const detail::OrderedJson session{
      {"press", state.press.spec()},
      {"cache_type", type_names[static_cast<size_t>(state.layers[0].cache.format().type)]},
      {"tokens_seen", state.tokens_seen},
      {"protected_tokens", state.options.protected_tokens},
      {"seed", state.options.seed},
      {"long_rope", state.long_range},
      {"layers", layers},
      {"warnings", state.warnings},
      {"notes", notes}};
  contents.metadata = {{"format", std::string(format_name)},
                       {"version", std::string(format_version)},
                       {"fingerprint", fingerprint(*state.model)},
                       {"session", detail::dump(session)}};
  contents.metadata["checksum"] = checksum(contents);
  write_safetensors(file, contents);
}

Session Session::load(const std::filesystem::path& file, std::shared_ptr<const ModelInfo> model,
                      const std::function<AnyPress(const std::string&)>& make_press,
                      std::map<std::string, std::string>* notes) {
  const detail::NoAutograd no_autograd;
  Safetensors contents = read_verified(file, *model);
  const detail::Json document = detail::parse_json(contents.metadata["session"], file.string());
  const Field session(document, file);
  const auto* const type = std::ranges::find(type_names, session["cache_type"].text());
  if (type == type_names.end()) session["cache_type"].refuse("is unknown");
  if (!session["seed"].json().is_number_unsigned()) session["seed"].refuse("must be a whole number");
  const SessionOptions options{.cache_type = static_cast<RowType>(type - type_names.begin()),
                               .protected_tokens = session["protected_tokens"].integer(0),
                               .seed = session["seed"].json().get<uint64_t>()};

  auto state = std::make_unique<State>(std::move(model), make_press(session["press"].text()), options);
  state->tokens_seen = session["tokens_seen"].integer(0);
  state->long_range = session["long_rope"].flag_or(false) && state->model->long_rope;
  const std::vector<Field> layers = session["layers"].items();
  if (layers.size() != state->layers.size()) session["layers"].refuse("must have an entry for each layer");
  for (int64_t layer = 0; layer < std::ssize(layers); ++layer) restore_layer(*state, layer, layers[layer], contents);
  if (session["warnings"]) {
    for (const Field& warning : session["warnings"].items()) state->warnings.push_back(warning.text());
  }
  if (notes != nullptr) {
    for (const auto& note : session["notes"].json().items()) (*notes)[note.key()] = session["notes"][note.key()].text();
  }
  return Session(std::move(state));
}

}  // namespace kvpress
