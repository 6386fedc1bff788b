#include <ATen/ATen.h>
#include <ATen/record_function.h>

#include <kvpress/model/devices.hpp>
#include <kvpress/ops/rows.hpp>
#include <kvpress/session/step.hpp>
#include <mutex>
#include <random>

#include "core/fail.hpp"
#include "core/hash.hpp"
#include "formats/model_path.hpp"
#include "model/forward.hpp"
#include "model/model_parts.hpp"
#include "model/prefill.hpp"
#include "ops/cuda/ops.hpp"

namespace kvpress {
namespace {

using detail::fail;

/// Reads all the weights, so it runs only when a cache is saved or loaded, and once.
std::function<std::string()> lazy_fingerprint(const std::filesystem::path& path, uint64_t settings,
                                              WeightFormat format) {
  struct Memo {
    std::once_flag once;
    std::string value;
  };
  if (format != WeightFormat::stored) settings = detail::mix(settings, static_cast<uint64_t>(format));
  return [path = absolute(path), settings, memo = std::make_shared<Memo>()] {
    std::call_once(memo->once, [&] {
      memo->value = fmt::format("{:016x}", detail::digest_tensors(settings, detail::open_checkpoint(path)));
    });
    return memo->value;
  };
}

/// Unpacks `matrix` when it is asked for, unless an earlier result is still in use.
std::function<std::shared_ptr<const at::Tensor>()> shared_unpacking(const ops::Matrix& matrix, at::ScalarType type) {
  struct Memo {
    std::mutex mutex;
    std::weak_ptr<const at::Tensor> latest;
  };
  return [matrix, type, memo = std::make_shared<Memo>()] {
    const std::scoped_lock lock(memo->mutex);
    std::shared_ptr<const at::Tensor> dense = memo->latest.lock();
    if (!dense) memo->latest = dense = std::make_shared<const at::Tensor>(matrix.dense(type));
    return dense;
  };
}

/// The rows, each as wide as the hidden states, of all of a layer's matrices.
int64_t rows_of_layer(const detail::ModelConfig& config, int64_t layer) {
  const ModelInfo& info = config.info;
  const detail::Experts& experts = config.experts;
  const int64_t inner = experts.serve(layer) ? experts.count * experts.intermediate_size : config.intermediate_size;
  return 2 * (info.query_heads + info.kv_heads) * info.head_dim + 3 * inner;
}

void assign_devices(detail::ModelConfig& config, std::span<const at::Device> wanted) {
  ModelInfo& info = config.info;
  std::vector<at::Device> devices;
  for (const at::Device device : wanted) devices.push_back(parse_device(device.str()));
  if (devices.empty()) fail("a model needs at least one device");
  std::vector<size_t> places(info.layers.size());
  if (devices.size() > 1) {
    std::vector<int64_t> free_bytes;
    for (const at::Device device : devices) {
      if (!device.is_cuda()) fail("a model can be spread only over GPUs, not over {}", device.str());
      // Without our kernels there is no way to ask, so the devices count as equal.
      free_bytes.push_back(ops::cuda::serves(device) ? ops::cuda::backend()->free_bytes(device) : int64_t{1} << 50);
    }
    const int64_t row_bytes = info.hidden_size * static_cast<int64_t>(c10::elementSize(info.dtype));
    std::vector<int64_t> layer_bytes;
    for (int64_t layer = 0; layer < std::ssize(places); ++layer)
      layer_bytes.push_back(rows_of_layer(config, layer) * row_bytes);
    places = place_layers(layer_bytes, config.vocab_size * row_bytes, config.vocab_size * row_bytes, free_bytes);
  }
  for (size_t layer = 0; layer < places.size(); ++layer) info.layers[layer].device = devices[places[layer]];
}

void check_tokens(std::span<const TokenId> tokens, int64_t vocab_size) {
  for (const TokenId token : tokens) {
    if (token < 0 || token >= vocab_size) fail("token {} is outside the model's vocabulary of {}", token, vocab_size);
  }
}

detail::Decoder make_decoder(detail::Checkpoint& checkpoint, const ModelOptions& options) {
  RECORD_USER_SCOPE("kvpress::load_weights");
  ModelInfo& info = checkpoint.config.info;
  info.dtype = options.dtype.value_or(checkpoint.dtype);
  ops::row_type(info.dtype);  // Throws for a type without kernels.
  assign_devices(checkpoint.config, options.devices);
  detail::Weights weights = detail::load_weights(checkpoint, options.weights);
  for (size_t layer = 0; layer < info.layers.size(); ++layer) {
    const ops::Matrix& output = weights.layers[layer].output.weight;
    if (output.is_packed()) info.layers[layer].output_projection = shared_unpacking(output, info.dtype);
  }
  return {std::move(checkpoint.config), std::move(weights)};
}

}  // namespace

Model Model::load(const std::string& folder_or_name, const ModelOptions& options) {
  const std::filesystem::path path = detail::find_model(folder_or_name);
  detail::Checkpoint checkpoint = detail::open_checkpoint(path);
  if (checkpoint.tensors.empty()) fail("{}: the checkpoint has no tensors", checkpoint.source);
  if (checkpoint.is_quantized() && options.weights != WeightFormat::stored)
    fail("{} is quantized already, and rounding it again would only lose more; leave out --weights", checkpoint.source);
  checkpoint.config.info.name = folder_or_name;
  checkpoint.config.info.fingerprint = lazy_fingerprint(path, checkpoint.config.digest, options.weights);
  return Model(std::make_shared<const Parts>(path, make_decoder(checkpoint, options), options));
}

Model Model::with_random_weights(const std::filesystem::path& folder, const ModelOptions& options) {
  detail::Checkpoint checkpoint{.config = detail::read_config(folder), .source = folder};
  checkpoint.dtype = checkpoint.config.dtype.value_or(at::kBFloat16);
  checkpoint.config.info.name = folder;
  // No other model may take this one's saved caches.
  checkpoint.config.info.fingerprint = [draw = std::random_device()()] { return fmt::format("random-{:08x}", draw); };
  return Model(std::make_shared<const Parts>(folder, make_decoder(checkpoint, options), options));
}

const std::shared_ptr<const ModelInfo>& Model::info() const { return parts_->info; }
const std::filesystem::path& Model::folder() const { return parts_->folder; }
int64_t Model::vocab_size() const { return parts_->decoder.config.vocab_size; }
std::span<const TokenId> Model::stop_tokens() const { return parts_->decoder.config.stop_tokens; }

void Model::check(const Session& session, std::span<const TokenId> tokens) const {
  if (session.model() != info()) fail("the session was made for another model than {}", info()->name);
  check_tokens(tokens, vocab_size());
}

Step::Outcome Model::forward_each(std::span<const Feed> batch, Logits logits) const {
  return detail::Forward::logits(*this, batch, logits);
}

at::Tensor Model::forward(std::span<const Feed> batch, Logits logits) const {
  const Step::Outcome outcome = forward_each(batch, logits);
  for (const std::exception_ptr& failure : outcome.failures) {
    if (failure) std::rethrow_exception(failure);
  }
  return outcome.result;
}

at::Tensor Model::forward(Session& session, std::span<const TokenId> tokens, Phase phase, Logits logits) const {
  return detail::Forward::alone(*this, {&session, tokens, phase}, logits, {});
}

void Model::feed_context(Session& session, std::span<const TokenId> tokens, const Pause& pause) const {
  Step step(session, std::ssize(tokens), Phase::context);
  step.remember(tokens);
  parts_->decoder.run(step, {.tokens = tokens}, {}, pause);
  step.finish();
}

void Model::prefill(Session& session, std::span<const TokenId> tokens, const PrefillOptions& options) const {
  check(session, tokens);
  detail::reach_rope_range(*this, session, std::ssize(tokens), options);
  detail::Prefill prefill(*this, session, tokens, options);
  while (!prefill.is_done()) prefill.advance(session);
}

void Model::finish_context(Session& session, std::span<const TokenId> tokens, const PromptInfo& prompt,
                           const Pause& pause) const {
  check(session, tokens);
  const auto forward = [&](Step& step, const Pass& pass) {
    check_tokens(pass.tokens, vocab_size());  // A press may have them from a saved cache.
    const at::Tensor logits = parts_->decoder.run(step, pass, pass.logit_rows, pause);
    if (pass.logits != nullptr) *pass.logits = logits;
  };
  session.finish_context(tokens, forward, prompt, pause);
}

}  // namespace kvpress
