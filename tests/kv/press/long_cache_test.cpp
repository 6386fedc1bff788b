#include <kvpress/session/contract.hpp>

#include "support/models.hpp"
#include "support/presses.hpp"

using namespace kvpress;
using namespace kvpress::test;

TEST_CASE("a layer that is scored in blocks gets the scores that it would get whole") {
  ModelInfo model = contract_model();
  model.layers = {{Rope::standard(32, 1e4), 0, device()}};
  model.query_heads = model.kv_heads = 32;
  model.dtype = at::kBFloat16;
  look_at_layer(model, 4500, [](const Layer& layer) {
    const LayerView all = layer.views().front();
    const auto count_blocks = [](const LayerView& view) {
      return view.in_blocks([](const LayerView&) { return at::ones({1}); }).size(0);
    };
    REQUIRE((count_blocks(all) > 1 && count_blocks(layer.view(5)) == 1));
    const auto check_close = [](const at::Tensor& got, const at::Tensor& expected, double share = 1e-4) {
      CHECK(max_difference(got, expected) < share * expected.abs().max().item<double>());
    };
    check_close(all.key_norms(), all.keys().norm(2, -1));
    check_close(all.value_norms(), all.values().norm(2, -1));

    for (const char* const spec : {"knorm", "keydiff", "cur", "expected_attention", "cap"}) {
      CAPTURE(spec);
      const AnyScorer scorer = make_press(spec);
      check_close(all.score(*scorer)[5], layer.view(5).score(*scorer)[0]);
    }

    // Its scores depend on an entry's own block and the next alone.
    const AnyScorer lagkv = make_press("lagkv(n_sink=0, lag_size=100, cross_scoring=true)");
    check_close(all.score(*lagkv).slice(1, 3700), all.slice(3700, 4500, 0).score(*lagkv));

    // A sketch wider than the keys loses nothing, so this is the exact leverage but for the small ridge.
    const at::Tensor keys = all.keys_before_rope().cpu();
    const at::Tensor exact = std::get<0>(at::linalg_qr(keys - keys.mean(1, true))).square().sum(-1);
    check_close(all.score(*AnyScorer(make_press("leverage_score(sketch_dimension=64)"))),
                (exact - exact.mean()) / exact.std(), 1e-3);
  });
}
