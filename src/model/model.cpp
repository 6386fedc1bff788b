#include <ATen/ATen.h>

#include <kvpress/core/hub.hpp>
#include <kvpress/model/devices.hpp>
#include <kvpress/ops/rows.hpp>
#include <kvpress/session/step.hpp>
#include <mutex>
#include <random>

#include "core/fail.hpp"
#include "core/tensor_digest.hpp"
#include "model/forward.hpp"
#include "model/model_parts.hpp"
#include "model/prefill.hpp"
#include "ops/cuda/ops.hpp"

namespace kvpress {
namespace {

using detail::fail;

/// Reads all the weights, so it runs only when a cache is saved or loaded, and once.
std::function<std::string()> lazy_fingerprint(const std::filesystem::path& folder, uint64_t settings) {
  struct Memo {
    std::once_flag once;
    std::string value;
  };
  return [folder = absolute(folder), settings, memo = std::make_shared<Memo>()] {
    std::call_once(memo->once, [&] {
      memo->value = fmt::format("{:016x}", detail::digest(settings, detail::map_checkpoint(folder)));
    });
    return memo->value;
  };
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
      free_bytes.push_back(ops::cuda::backend() != nullptr ? ops::cuda::backend()->free_bytes(device)
                                                           : int64_t{1} << 50);
    }
    const int64_t row_bytes = info.hidden_size * static_cast<int64_t>(c10::elementSize(info.dtype));
    const int64_t layer_rows = 2 * (info.query_heads + info.kv_heads) * info.head_dim + 3 * config.intermediate_size;
    places = place_layers(std::vector(places.size(), layer_rows * row_bytes), config.vocab_size * row_bytes,
                          config.vocab_size * row_bytes, free_bytes);
  }
  for (size_t layer = 0; layer < places.size(); ++layer) info.layers[layer].device = devices[places[layer]];
}

}  // namespace

Model Model::load(const std::string& folder_or_name, const ModelOptions& options) {
  const std::filesystem::path folder = find_checkpoint(folder_or_name);
  detail::ModelConfig config = detail::read_config(folder);
  const detail::TensorMap tensors = detail::map_checkpoint(folder);
  config.info.name = folder_or_name;
  config.info.dtype = options.dtype.value_or(config.dtype.value_or(detail::stored_type(tensors, folder)));
  ops::row_type(config.info.dtype);  // Throws for a type without kernels.
  config.info.fingerprint = lazy_fingerprint(folder, config.digest);
  assign_devices(config, options.devices);
  detail::Weights weights = detail::arrange_weights(tensors, folder, config);
  return Model(std::make_shared<const Parts>(folder, detail::Decoder{std::move(config), std::move(weights)}, options));
}

Model Model::with_random_weights(const std::filesystem::path& folder, const ModelOptions& options) {
  detail::ModelConfig config = detail::read_config(folder);
  config.info.name = folder;
  config.info.dtype = options.dtype.value_or(config.dtype.value_or(at::kBFloat16));
  ops::row_type(config.info.dtype);  // Throws for a type without kernels.
  // No other model may take this one's saved caches.
  config.info.fingerprint = [draw = std::random_device()()] { return fmt::format("random-{:08x}", draw); };
  assign_devices(config, options.devices);
  detail::Weights weights = detail::random_weights(config);
  return Model(std::make_shared<const Parts>(folder, detail::Decoder{std::move(config), std::move(weights)}, options));
}

const std::shared_ptr<const ModelInfo>& Model::info() const { return parts_->info; }
const std::filesystem::path& Model::folder() const { return parts_->folder; }
int64_t Model::vocab_size() const { return parts_->decoder.config.vocab_size; }
std::span<const TokenId> Model::stop_tokens() const { return parts_->decoder.config.stop_tokens; }

void Model::check(const Session& session, std::span<const TokenId> tokens) const {
  if (session.model() != info()) fail("the session was made for another model than {}", info()->name);
  for (const TokenId token : tokens) {
    if (token < 0 || token >= vocab_size())
      fail("token {} is outside the model's vocabulary of {}", token, vocab_size());
  }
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
  const Feed only{&session, tokens, phase};
  return forward({&only, 1}, logits);
}

void Model::feed_context(Session& session, std::span<const TokenId> tokens, const Progress& progress) const {
  Step step(session, std::ssize(tokens), Phase::context);
  parts_->decoder.run(step, {.tokens = tokens}, {}, progress);
  step.finish();
}

void Model::prefill(Session& session, std::span<const TokenId> tokens, const PrefillOptions& options) const {
  detail::Prefill prefill(*this, session, tokens, options);
  while (!prefill.is_done()) prefill.advance(session);
}

void Model::finish_context(Session& session, std::span<const TokenId> tokens, const PromptInfo& prompt) const {
  check(session, tokens);
  const auto forward = [&](Step& step, const Pass& pass) {
    const at::Tensor logits = parts_->decoder.run(step, pass, pass.logit_rows);
    if (pass.logits != nullptr) *pass.logits = logits;
  };
  session.finish_context(tokens, forward, prompt);
}

}  // namespace kvpress
