#include <kvpress/core/safetensors.hpp>
#include <kvpress/ops/rows.hpp>

#include "support/models.hpp"

using namespace kvpress;
using namespace kvpress::test;

namespace {

Session load(const std::filesystem::path& file, const Model& model = tiny().model()) {
  return Session::load(file, model.info(), [](const std::string& spec) { return make_press(spec); });
}

/// What the release gave for a file of tests/fixtures/formats. With grouped rows, the tokens are those after unpacking
/// them.
json recorded_answer(const std::string& name) {
  const json unpacked = read_json(source_dir() / "tests/fixtures/oracle/unpacked_answers.json");
  const std::filesystem::path file = source_dir() / "tests/fixtures/formats" / (name + ".answer.json");
  if (!exists(file)) return unpacked.at(name);
  const json stored = read_json(file);
  json answer = unpacked.contains(name) ? unpacked[name] : stored["answers"][0];
  answer["kept"] = stored["cache"]["kept"];
  return answer;
}

void check_stored_answer(const Answer& answer, const json& expected) {
  CHECK(answer.tokens == expected["token_ids"].get<std::vector<TokenId>>());
  CHECK(max_difference(answer.logprobs, expected["logprobs"].get<std::vector<float>>()) < 5e-3);
}

}  // namespace

TEST_CASE("a session saved in mid-answer goes on with the same logits, under every press") {
  const at::ScalarType type = GENERATE(at::kFloat, at::kBFloat16);
  const RowType rows = ops::row_type(type);
  const Model& model = tiny("qwen3", type).model();
  const TemporaryFolder folder;
  int round = 0;
  for (const auto& [name, spec] : sample_specs()) {
    CAPTURE(spec, type);
    const SessionOptions options{std::array{rows, RowType::int8, RowType::int4}[round++ % 3], 3, 99};
    Session original = continued(model, prefilled(model, active_press(spec), 100, options), 6).session;
    original.save(folder / "cache");
    const Generation restored = continued(model, load(folder / "cache", model), 9);
    const Generation expected = continued(model, std::move(original), 9);
    CHECK(restored.logprobs == expected.logprobs);
    CHECK(restored.session.kept() == expected.session.kept());
  }
}

TEST_CASE("a damaged file is refused wherever the damage is") {
  const TemporaryFolder folder;
  prefilled(tiny().model(), make_press("adakv(knorm, budget=2)"), 20).save(folder / "cache");
  const std::string whole = read_bytes(folder / "cache");
  for (size_t at = 0; at < whole.size(); at += at < 1500 ? 1 : 97) {
    CAPTURE(at);
    std::string flipped = whole;
    flipped[at] = static_cast<char>(whole[at] ^ 1 << at % 8);
    for (const std::string& bytes : {flipped, whole.substr(0, at)}) {
      write_bytes(folder / "damaged", bytes);
      CHECK_REFUSED(load(folder / "damaged"), "checksum");
    }
  }
  CHECK_REFUSED(load(tiny_model("qwen3") / "model.safetensors"), "not a saved cache");
}

TEST_CASE("the fingerprint follows the weights and the settings, not the folder") {
  const TemporaryFolder folder;
  prefilled(tiny().model(), {}, 20).save(folder / "cache");
  copy_model("qwen3", folder / "model");
  CHECK(load(folder / "cache", Model::load(folder / "model")).tokens_seen() == 20);

  Safetensors weights = read_safetensors(folder / "model/model.safetensors");
  weights.tensors.at("model.layers.1.mlp.up_proj.weight")[40][7] += 0.5;
  write_safetensors(folder / "model/model.safetensors", weights);
  CHECK_REFUSED(load(folder / "cache", Model::load(folder / "model")), "fingerprint");
  copy_model("qwen3", folder / "model", {{"rope_theta", 5e5}});
  CHECK_REFUSED(load(folder / "cache", Model::load(folder / "model")), "fingerprint");
  CHECK_REFUSED(load(folder / "cache", tiny("llama").model()), "fingerprint");
}

TEST_CASE("a conversation of format version 2 opens and goes on") {
  Conversation chat = Conversation::load(tiny(), source_dir() / "tests/fixtures/formats/conversation-v2.safetensors");
  CHECK(chat.messages().at(0).content == " Who?");
  std::vector<Message> messages = chat.messages();
  messages.push_back({"user", "Why?"});
  const std::string whole = tiny().chat().render(messages);
  const std::string unfed = whole.substr(whole.find("<|im_start|>assistant"));
  const GenerateOptions six_tokens{.max_new_tokens = 6};
  const auto answer_with_cut_before = [&](const std::string& text) {
    const size_t cut = unfed.rfind(text);
    return tiny().complete({.session = chat.session().fork(),
                            .question = tiny().tokenizer().encode(unfed.substr(cut)),
                            .options = six_tokens,
                            .context = {{tiny().tokenizer().encode(unfed.substr(0, cut))}}});
  };
  // The version that recorded the answer ended a reply's span where the next message's text begins.
  const Answer as_recorded = answer_with_cut_before("Why?");
  const json expected = recorded_answer("conversation-v2");
  check_stored_answer(as_recorded, expected);
  CHECK(as_recorded.session.kept() == expected["kept"].get<KeptTokens>());
  const Answer as_cut_now = answer_with_cut_before("<|im_end|>\n<|im_start|>user");
  CHECK(chat.say("Why?", {.generate = six_tokens}).logprobs == as_cut_now.logprobs);
}

TEST_CASE("a stored conversation whose newest turn waits for auto has it compressed later") {
  Conversation chat =
      Conversation::load(tiny(), source_dir() / "tests/fixtures/formats/conversation-v3-waiting.safetensors");
  const auto exact_tokens = [&] {
    int64_t tokens = chat.session().tokens_seen();
    for (const Choice& choice : chat.session().choices()) tokens -= choice.tokens;
    return tokens;
  };
  constexpr int64_t waiting = 10;
  const int64_t exact_before = exact_tokens();
  REQUIRE(chat.session().tokens_seen() == 178);
  chat.add_documents({{read_text_file(source_dir() / "examples/data/handbook.txt").substr(0, 200)}});
  CHECK(exact_tokens() == exact_before - waiting);
}

TEST_CASE("a cache of each format version opens and answers") {
  const std::string name = GENERATE("cache-v1", "cache-v2", "cache-v3", "cache-v3-grouped", "cache-v3-digests");
  CAPTURE(name);
  const json expected = recorded_answer(name);
  const Context context = tiny().load_context(source_dir() / "tests/fixtures/formats" / (name + ".safetensors"));
  CHECK(context.session.kept() == expected["kept"].get<KeptTokens>());
  check_stored_answer(tiny().answer(context, "Which?", {.generate = {.max_new_tokens = 6}}), expected);
}

TEST_CASE("an older cache whose protected tokens share a part with pressed ones goes on") {
  const Model& model = tiny().model();
  // Tokens 100 to 119, of which 8 are protected, under knorm(budget=4).
  Session session = load(source_dir() / "tests/fixtures/formats/cache-v3-protected.safetensors");
  const json expected = read_json(source_dir() / "tests/fixtures/formats/cache-v3-protected.kept.json");
  CHECK(session.kept() == expected["saved"].get<KeptTokens>());
  model.prefill(session, span_of(120, 130));
  CHECK(session.kept() == expected["after_10_more"].get<KeptTokens>());
  const TemporaryFolder folder;
  session.save(folder / "again");
  CHECK(load(folder / "again").kept() == session.kept());
}
