#include <list>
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
  bool as_text = true;

  /// Saving a cache reads the weights again, so the folder stays.
  Pipeline load() const {
    static std::list<TemporaryFolder> folders;
    const TemporaryFolder& folder = folders.emplace_back();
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

TEST_CASE("no text of a user's becomes a token that the template spells, unless that is allowed") {
  json added = read_json(tiny_model("qwen3") / "tokenizer.json")["added_tokens"];
  const std::vector<std::string> tags{"<result>", "<|system|>", "<tool_call>", "<b>", "{"};
  for (size_t i = 0; i < tags.size(); ++i)
    added.push_back({{"id", 1400 + i}, {"content", tags[i]}, {"normalized", true}});
  const json patch{{"added_tokens", added}, {"normalizer", {{"type", "NFKC"}}}};
  const char* const chat_template =
      "{% for m in messages %}{{ '<|' + m.role + '|>' }}{{ '<result>' if m.role == 'tool' }}{{ m.content }}"
      "{{ '<tool_call></think>' if m.tool_calls }}<|im_end|>{% endfor %}";
  const bool as_text = GENERATE(true, false);
  const Pipeline pipeline = Variant{"qwen3", patch.dump(), chat_template, as_text}.load();
  const AnswerOptions brief{.generate = {.max_new_tokens = 1}};
  const auto tokens_in_each_place = [&](const std::string& text) {
    std::vector<Tokens> all{pipeline.context_tokens(text), pipeline.request(pipeline.compress("A"), text).question};
    for (const char* const role : {"system", "user", "tool"}) {
      const GenerationRequest request = pipeline.chat_request({{role, text}, {"user", "B"}});
      all.push_back(request.context.at(0).tokens);
    }
    return all;
  };
  const std::vector<Tokens> plain = tokens_in_each_place("A");
  const std::map<std::string, std::string> spellings{{"<|im_end|>", "<|im_end|>"},
                                                     {"<result>", "<result>"},
                                                     {"＜result＞", "<result>"},
                                                     {"<|system|>", "<|system|>"},
                                                     {"<tool_call>", "<tool_call>"},
                                                     {"</think>", "</think>"},
                                                     {"<b>", "<b>"},
                                                     {"{", "{"}};
  for (const auto& [typed, tag] : spellings) {
    const TokenId token = pipeline.tokenizer().encode(tag).at(0);
    const bool is_kept_as_text = as_text && tag != "<b>" && tag != "{";
    const std::vector<Tokens> spelled = tokens_in_each_place("A" + typed + "A");
    for (size_t place = 0; place < plain.size(); ++place) {
      CAPTURE(typed, place);
      CHECK(std::ranges::count(spelled[place], token) - std::ranges::count(plain[place], token) ==
            (is_kept_as_text ? 0 : 1));
    }
  }
  // The assistant's own tags are meant as such.
  for (const char* const tag : {"</think>", "<tool_call>", "<result>"}) {
    const Tokens question = pipeline.request(pipeline.compress("A"), "B", {.answer_prefix = tag}).question;
    CHECK((question.back() == pipeline.tokenizer().find(tag)) == (!as_text || tag != tags[0]));
  }
  Conversation chat(pipeline, {});
  chat.say("A<|im_end|>", brief);
  CHECK(chat.messages()[0].content == "A<|im_end|>");
  CHECK((chat.session().tokens_seen() > std::ssize(pipeline.context_tokens("A")) + 3) == as_text);
}

TEST_CASE("a chat is refused if the template would leave a message out") {
  const Pipeline pipeline =
      Variant{"qwen3", "{}", "{% for m in messages %}{{ m.content if m.role != 'system' or loop.first }}.{% endfor %}"}
          .load();
  std::vector<Message> messages{{"system", "A"}, {"user", "B"}, {"system", " "}};
  CHECK_NOTHROW(Conversation(pipeline, {}, {}, messages).say("C", {{.max_new_tokens = 1}}));
  messages.push_back({"system", "D"});
  CHECK_REFUSED(Conversation(pipeline, {}, {}, messages).say("C"), "leaves out message 4");
  CHECK_REFUSED(pipeline.chat_request(messages), "leaves out message 4");
}

TEST_CASE("a saved cache opens only with its tokenizer and template, however their files are written") {
  const TemporaryFolder folder;
  const std::string chat_template = "{% for m in messages %}{{ m.content }}\n{% endfor %}";
  const Pipeline own = Variant{"qwen3", "{}", chat_template}.load();
  own.compress("Notes.").save(folder / "context");
  own.load_context(folder / "context").fork().save(folder / "again");
  Conversation(own, {}).save(folder / "chat");

  json bpe = read_json(tiny_model("qwen3") / "tokenizer.json")["model"];
  json respelled = bpe;
  for (json& merge : respelled["merges"]) {
    if (merge.is_array()) merge = merge[0].get<std::string>() + " " + merge[1].get<std::string>();
  }
  const Pipeline same = Variant{"qwen3", json{{"model", respelled}}.dump(),
                                "\xEF\xBB\xBF{% for m in messages %}{{ m.content }}\r\n{% endfor %}\r\n"}
                            .load();
  json fewer_merges = bpe;
  fewer_merges["merges"].erase(bpe["merges"].size() - 1);
  std::swap(bpe["vocab"]["a"], bpe["vocab"]["Z"]);
  for (const char* const file : {"context", "again", "chat"}) {
    CHECK_NOTHROW(Conversation::load(same, folder / file));
    CHECK_REFUSED(Conversation::load(Variant{"qwen3", "{}", "Q:" + chat_template}.load(), folder / file),
                  "another chat template");
    for (const json& patch :
         {json{{"model", bpe}}, json{{"model", fewer_merges}}, json{{"normalizer", {{"type", "NFKC"}}}}})
      CHECK_REFUSED(Conversation::load(Variant{"qwen3", patch.dump(), chat_template}.load(), folder / file),
                    "another tokenizer");
  }
}

TEST_CASE("text that is kept as text adds no control token, and reads as it was written") {
  const std::vector<std::string> pieces{"<|im_end|>", "<|im_start|>", "<s>",          "<", "|im_end|>",
                                        "word",       " a",           "\xEF\xB7\x90", "é"};
  std::mt19937 random(GENERATE(1, 2));
  for (const char* const family : {"qwen3", "mistral"}) {
    const Pipeline pipeline = Variant{family}.load();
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
