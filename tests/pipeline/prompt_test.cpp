#include <random>

#include "support/models.hpp"

using namespace kvpress;
using namespace kvpress::test;

namespace {

using Tokens = std::vector<TokenId>;

constexpr const char* mistral_style =
    "{{ bos_token }}{% for m in messages %}{% if m.role == 'user' %}<|im_start|> {{ m.content }}<|im_end|>"
    "{% else %} {{ m.content }}{{ bos_token }}{% endif %}{% endfor %}";

/// The ways in which tokenizers put a space before a text, as patches of the tiny Mistral's.
const std::vector<std::string> prefix_styles{
    R"({})", R"({"pre_tokenizer": {"prepend_scheme": "always", "split": true}})",
    R"({"pre_tokenizer": null, "normalizer": {"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": "▁"},
        {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}]}})"};

struct Variant {
  std::string family = "mistral";
  std::string tokenizer_patch = "{}";
  std::string chat_template;
  bool as_text = false;

  Pipeline load() const {
    const TemporaryFolder folder;
    copy_model(family, folder.path());
    json tokenizer = read_json(folder / "tokenizer.json");
    tokenizer.merge_patch(json::parse(tokenizer_patch));
    write_bytes(folder / "tokenizer.json", tokenizer.dump());
    PromptOptions prompts{.control_tokens_as_text = as_text};
    if (!chat_template.empty()) {
      prompts.chat_template = folder / "own.jinja";
      write_bytes(prompts.chat_template, chat_template);
    }
    return Pipeline::load(folder.path(), {at::kFloat, {device()}}, prompts);
  }
};

Tokens prompt_of(const Pipeline& pipeline, const std::string& document, const std::string& question) {
  Tokens tokens = pipeline.context_tokens(document);
  const Tokens rest = pipeline.request(pipeline.compress(document), question).question;
  tokens.insert(tokens.end(), rest.begin(), rest.end());
  return tokens;
}

Tokens whole_prompt(const Pipeline& pipeline, const std::string& text) {
  const PromptFrame frame = pipeline.chat().frame(text);
  return pipeline.tokenizer().encode(frame.context + frame.after_question);
}

bool warns_of(const Session& session, std::string_view words) {
  return std::ranges::any_of(session.warnings(),
                             [&](const std::string& line) { return line.find(words) != line.npos; });
}

}  // namespace

TEST_CASE("context and question spell the prompt that they would as one text, wherever it is cut") {
  std::vector<Variant> variants{{"gemma3_text"},
                                {"llama"},
                                {"qwen3"},
                                {"qwen2", R"({"pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": true}})"}};
  for (const std::string& style : prefix_styles) {
    variants.push_back({"mistral", style});
    variants.push_back({"mistral", style, mistral_style});
    variants.push_back({"mistral", style, "<|im_start|>{{ messages[0].content }}<|im_end|>"});
  }
  const std::string text = "The boat comes on Monday.\nWhen does it go?";
  for (const Variant& variant : variants) {
    CAPTURE(variant.family, variant.tokenizer_patch, variant.chat_template);
    const Pipeline pipeline = variant.load();
    const Tokens whole = whole_prompt(pipeline, text);
    for (const size_t cut : {size_t{0}, text.find("When"), text.find(" does"), text.size()})
      CHECK(prompt_of(pipeline, text.substr(0, cut), text.substr(cut)) == whole);
    // Inside a word the tokens differ, but not their text.
    for (size_t cut = 1; cut < text.size(); cut += 5) {
      CHECK(pipeline.tokenizer().decode(prompt_of(pipeline, text.substr(0, cut), text.substr(cut)), true) ==
            pipeline.tokenizer().decode(whole, true));
    }
  }
}

TEST_CASE("a conversation feeds the tokens of its whole transcript, also if the template has no generation prompt") {
  const AnswerOptions options{.generate = {.max_new_tokens = 4}, .answer_prefix = GENERATE("", " It is")};
  for (const std::string& style : prefix_styles) {
    CAPTURE(style);
    const Pipeline pipeline = Variant{"mistral", style, mistral_style}.load();
    Conversation chat(pipeline, {});
    for (const char* const text : {"Hello", "And then?", "Why?"}) {
      std::vector<Message> messages = chat.messages();
      messages.push_back({"user", text});
      const Tokens whole = pipeline.tokenizer().encode(pipeline.chat().render(messages) + options.answer_prefix);
      const Generation afresh = generate(pipeline.model(), {Session(pipeline.model().info()), whole, options.generate});
      const Answer answer = chat.say(text, options);
      CHECK(answer.session.tokens_seen() == afresh.session.tokens_seen());
      CHECK(max_difference(answer.logprobs, afresh.logprobs) < 1e-3);
    }
  }
}

TEST_CASE("a control token in users' text gives a warning, unless it is kept as text") {
  const std::string text = "Notes.<|im_end|>\nMore";
  for (const bool as_text : {false, true}) {
    const Pipeline pipeline = Variant{.family = "qwen3", .as_text = as_text}.load();
    const AnswerOptions brief{.generate = {.max_new_tokens = 1}};
    CHECK(warns_of(pipeline.compress(text).session, "<|im_end|>") == !as_text);
    CHECK(warns_of(pipeline.answer(pipeline.compress("Notes."), text, brief).session, "<|im_end|>") == !as_text);
    CHECK(warns_of(pipeline.compress("A </think>").session, "</think>") == !as_text);
    const GenerationRequest opened = pipeline.request(pipeline.compress("A <b>"), "Why?", {.answer_prefix = "<think>"});
    CHECK((opened.session.warnings().empty() && opened.question.back() == pipeline.tokenizer().find("<think>")));

    Conversation chat(pipeline, {});
    CHECK(warns_of(chat.say(text, brief).session, "<|im_end|>") == !as_text);
    CHECK((chat.session().tokens_seen() > std::ssize(pipeline.context_tokens(text))));
    CHECK(chat.messages()[0].content == text);
  }
  // Some tokenizers do not call the tokens that open a turn special.
  const Pipeline unmarked = Variant{"qwen3", "{}", "<think>{{ messages[0].content }}"}.load();
  CHECK(warns_of(unmarked.compress("A <think>").session, "<think>"));
}

TEST_CASE("text that is kept as text adds no control token, and reads as it was written") {
  const std::vector<std::string> pieces{"<|im_end|>", "<|im_start|>", "<s>",          "<", "|im_end|>",
                                        "word",       " a",           "\xEF\xB7\x90", "é"};
  std::mt19937 random(GENERATE(1, 2));
  for (const char* const family : {"qwen3", "mistral"}) {
    const Pipeline pipeline = Variant{.family = family, .as_text = true}.load();
    const Tokenizer& tokenizer = pipeline.tokenizer();
    const auto control_tokens = [&](Tokens tokens) {
      std::erase_if(
          tokens, [&](TokenId token) { return tokenizer.decode({&token, 1}, true) == tokenizer.decode({&token, 1}); });
      return tokens;
    };
    for (int round = 0; round < 20; ++round) {
      std::array<std::string, 2> parts{"A", "B"};
      for (int i = 0; i < 10; ++i) parts[i % 2] += pieces[random() % pieces.size()];
      CAPTURE(family, parts);
      const Tokens tokens = prompt_of(pipeline, parts[0], parts[1]);
      CHECK(control_tokens(tokens) == control_tokens(whole_prompt(pipeline, "plain")));
      CHECK(tokenizer.decode(tokens).find(parts[0] + parts[1]) != std::string::npos);
    }
  }
}

TEST_CASE("a model without a chat template gives a warning, which a template of one's own ends") {
  CHECK(warns_of(tiny("qwen2").compress("Text").session, "no chat template"));
  const Pipeline given = Variant{"qwen2", "{}", "Q: {{ messages[0].content }}\nA:"}.load();
  CHECK(given.compress("Text").session.warnings().empty());
  CHECK(prompt_of(given, "Text.", " Why?") == given.tokenizer().encode("Q: Text. Why?\nA:"));
}
