#include "support/models.hpp"

using namespace kvpress;
using namespace kvpress::test;

TEST_CASE("each sequence of a batch gives what it gives alone") {
  const Model& model = tiny().model();
  const std::vector<std::tuple<int64_t, int64_t, std::string>> rows{
      {7, 20, "chunkkv"},  {70, 3, "dms"},   {300, 25, "prefill_decoding"},
      {0, 9, "filtering"}, {41, 0, "knorm"}, {90, 12, "cam"}};
  const auto request = [&](size_t i) {
    const auto& [context, new_tokens, name] = rows[i];
    return GenerationRequest{prefilled(model, active_press(sample_specs().at(name)), context),
                             random_tokens(1 + static_cast<int64_t>(i % 2), i),
                             {.max_new_tokens = new_tokens, .temperature = 0.8, .seed = i, .ignore_stop_tokens = true}};
  };
  size_t next = 0;
  size_t finished = 0;
  generate_batch(
      model, 3, [&] { return next < rows.size() ? std::optional(request(next++)) : std::nullopt; },
      [&](int64_t i, const Generation& batched) {
        const Generation alone = generate(model, request(i));
        CHECK(std::ssize(batched.tokens) == std::get<1>(rows[i]));
        CHECK(batched.tokens == alone.tokens);
        CHECK(batched.session.kept() == alone.session.kept());
        ++finished;
      });
  CHECK(finished == rows.size());
}

TEST_CASE("a bfloat16 batch of contexts, questions and single tokens gives each what it gives alone", "[gpu-routes]") {
  const Model& model = tiny("qwen3", at::kBFloat16).model();
  std::vector<Session> sessions;
  std::vector<std::vector<TokenId>> tokens;
  std::vector<at::Tensor> alone;
  for (const auto& [context, fed] : {std::pair{70, 1}, {0, 40}, {300, 3}, {20, 1}, {150, 25}}) {
    sessions.push_back(prefilled(model, active_press("adakv(knorm)"), context));
    tokens.push_back(random_tokens(fed, context));
    Session fork = sessions.back().fork();
    alone.push_back(model.forward(fork, tokens.back(), Phase::question)[0]);
  }
  std::vector<Model::Feed> batch;
  for (size_t i = 0; i < sessions.size(); ++i) batch.push_back({&sessions[i], tokens[i], Phase::question});
  const at::Tensor expected = at::stack(alone);
  // A GPU rounds a batch's products otherwise, so this is the bound that bfloat16 keeps against float32.
  CHECK(((model.forward(batch) - expected).norm(2, 1) / expected.norm(2, 1)).max().item<double>() < 0.15);
}

TEST_CASE("generation stops at a stop token, even the first, and at the model's length") {
  const TokenId first = continued(tiny().model(), prefilled(tiny().model(), {}, 20), 1).tokens[0];
  const TemporaryFolder folder;
  copy_model("qwen3", folder.path(), {{"max_position_embeddings", 28}});
  write_bytes(folder / "generation_config.json", json{{"eos_token_id", {2, first}}}.dump());
  const Model model = Model::load(folder.path(), {at::kFloat, {device()}});
  const Generation stopped = generate(model, {prefilled(model, {}, 20), random_tokens(5, 1)});
  CHECK((stopped.stopped && stopped.tokens == std::vector{first}));
  const Generation cut = continued(model, prefilled(model, {}, 20), 100);
  CHECK((!cut.stopped && cut.tokens.size() == 4));
}

TEST_CASE("sampling follows the truncated, tempered distribution") {
  const Model& model = tiny().model();
  const Session context = prefilled(model, {}, 5);
  Session probe = context.fork();
  const auto [logits, tokens] = model.forward(probe, random_tokens(1), Phase::question)[0].topk(6);
  at::Tensor expected = (logits / 1.5).softmax(0);
  expected *= expected.cumsum(0) - expected < 0.8;
  expected /= expected.sum();

  constexpr uint64_t draws = 1500;
  const at::Tensor counts = at::zeros({model.vocab_size()});
  for (uint64_t seed = 0; seed < draws; ++seed) {
    const GenerateOptions options{.max_new_tokens = 1, .temperature = 1.5, .top_p = 0.8, .top_k = 6, .seed = seed};
    counts[generate(model, {context.fork(), random_tokens(1), options}).tokens[0]] += 1;
  }
  CHECK(counts.take(tokens).masked_select(expected > 0).sum().item<double>() == draws);
  CHECK(max_difference(counts.take(tokens) / static_cast<double>(draws), expected) < 4 * std::sqrt(0.25 / draws));
}

TEST_CASE("the repetition penalty lowers the prompt's and the answer's tokens once each, whatever their sign") {
  const Model& model = tiny().model();
  const double penalty = GENERATE(0.2, 1.3, 5.0);
  Session session = prefilled(model, {}, 20);
  const GenerateOptions options{.max_new_tokens = 100, .repetition_penalty = penalty, .ignore_stop_tokens = true};
  const Generation result = generate(model, {session.fork(), random_tokens(5, 1), options});
  CHECK(result.tokens != continued(model, session.fork(), 100).tokens);

  at::Tensor logits = model.forward(session, random_tokens(5, 1), Phase::question)[0];
  const at::Tensor seen = at::zeros_like(logits, at::kBool);
  for (const TokenId token : joined(random_tokens(20), random_tokens(5, 1))) seen[token] = true;
  for (size_t i = 0; i < result.tokens.size(); ++i) {
    const TokenId token = result.tokens[i];
    const at::Tensor lowered = at::where(logits > 0, logits / penalty, logits * penalty);
    REQUIRE(token == at::where(seen, lowered, logits).argmax().item<int64_t>());
    CHECK(std::abs(result.logprobs[i] - logits.log_softmax(0)[token].item<float>()) < 1e-5);
    seen[token] = true;
    logits = model.forward(session, {&token, 1}, Phase::generated)[0];
  }
}
