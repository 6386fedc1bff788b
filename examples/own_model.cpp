// A torch::nn attention module that hooks into kvpress in both ways. They must give the same outputs.
#include <torch/nn/module.h>
#include <torch/nn/modules/linear.h>
#include <torch/utils.h>

#include <iostream>
#include <kvpress/presses/builtin.hpp>
#include <kvpress/session/step.hpp>

namespace {

constexpr int64_t heads = 4;
constexpr int64_t dim = 32;
constexpr int64_t hidden = heads * dim;

struct Attention : torch::nn::Module {
  torch::nn::Linear input = register_module("input", torch::nn::Linear(hidden, 3 * hidden));
  torch::nn::Linear output = register_module("output", torch::nn::Linear(hidden, hidden));
  kvpress::Rope rope = kvpress::Rope::standard(dim, 10'000);
  at::Tensor keys = at::empty({heads, 0, dim});  // The dense cache, for the second way only.
  at::Tensor values = keys;

  kvpress::Activations project(const at::Tensor& x, const kvpress::Step& step) {
    const std::vector<at::Tensor> parts = input(x).view({-1, 3, heads, dim}).unbind(1);
    const at::Tensor positions = step.positions().unsqueeze(1);
    return {rope.rotate(parts[0], positions), rope.rotate(parts[1], positions), parts[2], x, output->weight};
  }

  /// The first way: kvpress owns the cache and attends over it, so evicted entries cost nothing.
  at::Tensor with_library_cache(const at::Tensor& x, kvpress::Session& session, kvpress::Phase phase) {
    kvpress::Step step(session, x.size(0), phase);
    const at::Tensor attended = step.attend(/*layer=*/0, project(x, step));
    return step.finish(output(attended.flatten(1)));
  }

  /// The second way: the module keeps its dense cache, and masks the keys that the press has evicted. Where heads stay
  /// equally long, it could take session.dense(layer) as its cache instead.
  at::Tensor with_dense_cache(const at::Tensor& x, kvpress::Session& session, kvpress::Phase phase) {
    const at::Tensor masked = session.masked_key_indices(/*layer=*/0);
    kvpress::Step step(session, x.size(0), phase);
    const kvpress::Activations now = project(x, step);
    keys = at::cat({keys, now.keys.transpose(0, 1)}, 1);
    values = at::cat({values, now.values.transpose(0, 1)}, 1);

    const at::Tensor alive =
        at::ones({heads, keys.size(1)}, at::kBool).index_put_({masked[0], masked[1]}, at::zeros({}, at::kBool));
    const at::Tensor visible = alive.unsqueeze(1) & (at::arange(keys.size(1)) <= step.positions().unsqueeze(1));
    const at::Tensor attended = at::scaled_dot_product_attention(now.queries.transpose(0, 1), keys, values, visible);
    step.observe(/*layer=*/0, now);
    return step.finish(output(attended.transpose(0, 1).flatten(1)));
  }
};

}  // namespace

int main() {
  const torch::NoGradGuard no_gradients;
  Attention attention;
  const auto model = std::make_shared<const kvpress::ModelInfo>(kvpress::ModelInfo{
      .layers = {{attention.rope}}, .query_heads = heads, .kv_heads = heads, .head_dim = dim, .hidden_size = hidden});
  const auto press = kvpress::make_press("prefill_decoding(adakv(snapkv, compression_ratio=0.5), filtering(knorm))");
  kvpress::Session first(model, press);
  kvpress::Session second(model, press);

  bool agree = true;
  for (int step = 0; step < 20; ++step) {
    const at::Tensor x = at::randn({step == 0 ? 300 : 1, hidden});
    const auto phase = step == 0 ? kvpress::Phase::context : kvpress::Phase::generated;
    agree &= at::allclose(attention.with_library_cache(x, first, phase), attention.with_dense_cache(x, second, phase),
                          1e-4, 1e-5);
  }
  std::cout << "evicted " << first.stats().compression_ratio() << "; the two ways " << (agree ? "agree\n" : "differ\n");
  return agree ? 0 : 1;
}
