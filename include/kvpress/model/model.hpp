#pragma once

#include <kvpress/session/step.hpp>

namespace kvpress {

namespace detail {
class Forward;
class Prefill;
}  // namespace detail

/// How a model holds its matrices. The quantized formats have a scale for each 32 weights, and are made as the model
/// loads. They save memory and time on the CPU; a GPU holds the rounded numbers in the model's type.
enum class WeightFormat {
  stored,  ///< As the checkpoint has them, or for floats, in the model's type
  int8,
  int4,  ///< With the embedding and the head in 8 bits
};

struct ModelOptions {
  /// Of weights that are not quantized and, by default, the cache. Without it, the checkpoint's, which for a quantized
  /// file is bfloat16.
  std::optional<at::ScalarType> dtype;
  /// With several, the layers are spread over them by their free memory.
  std::vector<at::Device> devices = {at::kCPU};
  /// On one GPU, decoding steps are replayed as CUDA graphs. They give the same bits without.
  bool cuda_graphs = true;
  WeightFormat weights = WeightFormat::stored;
};

/// For which of a sequence's tokens forward() gives logits.
enum class Logits { none, last, all };

/// Gets the fraction of the work that is done.
using Progress = std::function<void(double)>;

struct PrefillOptions {
  /// If not 0, the press acts after every `chunk` tokens, which bounds the cache.
  int64_t chunk = 0;
  PromptInfo prompt;
  Progress progress;
  /// Feeds the tokens as a protected span; see Session::protect_next().
  bool protect = false;
};

/// A decoder with the weights of a Hugging Face checkpoint or a GGUF file. Immutable, cheap to copy and safe to share
/// between threads.
class Model {
 public:
  struct Feed {
    Session* session;
    std::span<const TokenId> tokens;
    Phase phase;
  };

  /// Takes a folder, a GGUF file, or a hub name that is in the local cache.
  static Model load(const std::string& folder_or_name, const ModelOptions& options = {});
  /// A model of the shape that config.json in `folder` gives, with random weights made on its devices. It is as fast as
  /// the real one, so a shape can be timed without its checkpoint.
  static Model with_random_weights(const std::filesystem::path& folder, const ModelOptions& options = {});

  const std::shared_ptr<const ModelInfo>& info() const;
  /// Or the GGUF file.
  const std::filesystem::path& folder() const;
  int64_t vocab_size() const;
  std::span<const TokenId> stop_tokens() const;

  /// One step for each sequence. Returns finite float32 logits on the CPU: [sequences, vocab] for `last`,
  /// [all tokens, vocab] for `all`.
  at::Tensor forward(std::span<const Feed> batch, Logits logits = Logits::last) const;
  at::Tensor forward(Session& session, std::span<const TokenId> tokens, Phase phase,
                     Logits logits = Logits::last) const;
  /// forward() for a batch in which a sequence's failure costs only that one. Its rows of the logits mean nothing.
  Step::Outcome forward_each(std::span<const Feed> batch, Logits logits = Logits::last) const;

  /// Feeds and compresses a whole context. Call Session::seal() first to leave what was fed earlier as it is.
  void prefill(Session& session, std::span<const TokenId> tokens, const PrefillOptions& options = {}) const;
  /// The last part of prefill(), for a session from Session::fork_with(). The press takes the `pause` as it works,
  /// and its passes before each layer.
  void finish_context(Session& session, std::span<const TokenId> tokens, const PromptInfo& prompt = {},
                      const Pause& pause = {}) const;

 private:
  friend class detail::Forward;
  friend class detail::Prefill;
  struct Parts;
  explicit Model(std::shared_ptr<const Parts> parts) : parts_(std::move(parts)) {}
  void check(const Session& session, std::span<const TokenId> tokens) const;
  void feed_context(Session& session, std::span<const TokenId> tokens, const Pause& pause) const;

  std::shared_ptr<const Parts> parts_;
};

}  // namespace kvpress
