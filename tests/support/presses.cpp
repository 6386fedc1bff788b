#include "support/presses.hpp"

#include <ATen/CPUGeneratorImpl.h>

#include <kvpress/session/step.hpp>

namespace kvpress::test {
namespace {

struct LookingPress : Press<LookingPress> {
  static constexpr std::string_view name = "looking";
  std::function<void(const Layer&)> look;

  Needs needs() const override { return {.queries = Needs::all}; }
  void after_attention(Layer& layer) const override { look(layer); }
};

}  // namespace

void look_at_layer(const ModelInfo& model, int64_t tokens, const std::function<void(const Layer&)>& look) {
  LookingPress press;
  press.look = look;
  const at::Generator random = at::detail::createCPUGenerator(1);
  const auto draw = [&](int64_t heads) {
    return at::randn({tokens, heads, model.head_dim}, random, at::kFloat).to(model.layers[0].device);
  };
  Session session(std::make_shared<const ModelInfo>(model), press);
  Step step(session, tokens, Phase::context);
  step.observe(0, {draw(model.query_heads), draw(model.kv_heads), draw(model.kv_heads)});
  step.finish();
}

}  // namespace kvpress::test
