#include <set>

#include "engine/drive.hpp"

using namespace kvpress;
using namespace kvpress::test;

TEST_CASE("the repetition penalty covers the whole prompt, however it came into the session") {
  const Model& model = tiny().model();
  const std::vector<TokenId> prompt = random_tokens(900);
  const std::vector<TokenId> context(prompt.begin(), prompt.end() - 5);
  const std::vector<TokenId> question(prompt.end() - 5, prompt.end());
  const AnyPress press = make_press(GENERATE("none", "knorm(budget=20)"));
  const auto fed = [&] {
    Session session(model.info(), press);
    model.prefill(session, context);
    return session;
  };
  const TemporaryFolder folder;
  fed().save(folder / "cache");
  std::vector<GenerationRequest> requests;
  requests.push_back({.session = Session(model.info(), press), .context = {{context}}});
  requests.push_back({fed().fork()});
  requests.push_back(
      {Session::load(folder / "cache", model.info(), [](const std::string& spec) { return make_press(spec); })});
  for (GenerationRequest& request : requests) {
    std::set<TokenId> seen(prompt.begin(), prompt.end());
    int changed = 0;
    request.question = question;
    request.options = {.max_new_tokens = 12, .repetition_penalty = 100, .ignore_stop_tokens = true};
    request.on_token = [&](TokenId token, const at::Tensor& logprobs) {
      // So large a penalty leaves the likeliest token that has not occurred.
      const at::Tensor others =
          logprobs.index_fill(0, at::tensor(std::vector<int64_t>(seen.begin(), seen.end())), -1e9);
      CHECK(token == others.argmax().item<int64_t>());
      changed += token != logprobs.argmax().item<int64_t>() ? 1 : 0;
      seen.insert(token);
    };
    generate(model, std::move(request));
    CHECK(changed > 0);
  }
}
