#include <future>

#include "support/models.hpp"

using namespace kvpress;
using namespace kvpress::test;

namespace {

const std::vector<Message> greeting{{"user", "hi"}};

std::string render(const std::string& source) { return ChatTemplate::parse(source).render(greeting); }

std::string repeated(const std::string& text, int count) {
  return fmt::to_string(fmt::join(std::vector(count, text), ""));
}

}  // namespace

TEST_CASE("each construct renders, or is refused, as in jinja2") {
  const json recorded = read_json(source_dir() / "tests/fixtures/oracle/templates.json");
  std::vector<Message> messages;
  for (const json& message : not_empty(recorded["messages"])) messages.push_back({message["role"], message["content"]});
  for (const json& entry : not_empty(recorded["templates"])) {
    const auto source = entry["source"].get<std::string>();
    CAPTURE(source);
    if (entry["rendered"].is_null()) {
      CHECK_REFUSED(ChatTemplate::parse(source).render(messages), "line 1: ");
    } else {
      CHECK(ChatTemplate::parse(source).render(messages) == entry["rendered"].get<std::string>());
    }
  }
}

TEST_CASE("what would render otherwise than in jinja2 is refused by name") {
  CHECK_REFUSED(render("{% include 'other' %}"), "\"include\"");
  CHECK_REFUSED(render("{% for m in messages recursive %}{% endfor %}"), "recursive");
  CHECK_REFUSED(render("{{ 'ab'.startswith('b', 1) }}"), "arguments");
  CHECK_REFUSED(render("{{ '10' | int(base=2) }}"), "\"base\"");
  CHECK_REFUSED(render("{{ '{:>4}'.format(1) }}"), "\">4\"");
  CHECK_REFUSED(render("{{ 'a'.zfill(3) }}"), "\"zfill\"");
  CHECK_REFUSED(render("{{ messages | select }}"), "iterator");
  CHECK_REFUSED(render("{% set all = messages | select %}{{ all | first }}{{ all | first }}"), "read twice");
  CHECK_REFUSED(render("{{ 2 ** 64 }}"), "too large");
}

TEST_CASE("macros stay within the limits on stack and work") {
  CHECK_REFUSED(render("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}"), "nested too deeply");
  CHECK_REFUSED(render("{% macro f(a=f()) %}{% endmacro %}{{ f() }}"), "nested too deeply");
  CHECK_REFUSED(render("{% macro f() %}" + repeated("{% for a in 'a' %}", 190) + "{{ f()" + repeated(" | trim", 390) +
                       " }}" + repeated("{% endfor %}", 190) + "{% endmacro %}{{ f() }}"),
                "nested too deeply");
  CHECK_REFUSED(render("{% macro f(n) %}{{ f(n - 1) ~ f(n - 1) if n }}{% endmacro %}{{ f(60) }}"), "more work");
  CHECK_REFUSED(render("{% macro f(t) %}{{ f(t ~ t) }}{% endmacro %}{{ f('a') }}"), "more work");
  CHECK_REFUSED(render("{% set n = namespace() %}{% for m in messages %}{% set n.l = loop %}{% endfor %}"), "stored");
  CHECK_REFUSED(render("{% for " + repeated("(", 100'000) + " %}"), "nested deeper");
  CHECK(render("{{ [" + repeated("1, ", 5'000) + "] | sum }}") == "5000");  // Long, but not deep.
}

TEST_CASE("a checkpoint's template is the first of three files") {
  const TemporaryFolder folder;
  const auto loaded = [&] { return ChatTemplate::load(folder.path()).render(greeting); };
  write_bytes(folder / "tokenizer_config.json", R"({"chat_template": null})");
  CHECK(!ChatTemplate::load(folder.path()).exists());
  write_bytes(folder / "chat_template.json", R"({"chat_template": "processor"})");
  CHECK(loaded() == "processor");
  for (const char* const form :
       {R"("config")", R"([{"name": "rag", "template": "x"}, {"name": "default", "template": "config"}])",
        R"({"rag": "x", "default": "config"})"}) {
    write_bytes(folder / "tokenizer_config.json", fmt::format(R"({{"chat_template": {}}})", form));
    CHECK(loaded() == "config");
  }
  write_bytes(folder / "chat_template.jinja", "\xEF\xBB\xBFown\r\n");
  CHECK(loaded() == "own");
}

TEST_CASE("a template sees every token that the tokenizer names") {
  const TemporaryFolder folder;
  write_bytes(folder / "chat_template.jinja", "{{ bos_token }} {{ eos_token }} {{ pad_token }} {{ add_bos_token }}");
  write_bytes(folder / "special_tokens_map.json", R"({"eos_token": {"content": "map"}})");
  json config{{"bos_token", "B"}, {"eos_token", "config"}, {"pad_token", {{"content", "P"}}}, {"add_bos_token", true}};
  write_bytes(folder / "tokenizer_config.json", config.dump());
  CHECK(ChatTemplate::load(folder.path()).render(greeting) == "B map P ");
  config["added_tokens_decoder"] = json::object();
  write_bytes(folder / "tokenizer_config.json", config.dump());
  CHECK(ChatTemplate::load(folder.path()).render(greeting) == "B config P ");
}

TEST_CASE("a checkpoint's broken template fails only when it is used") {
  const auto [name, bytes] = GENERATE(table<std::string, std::string>(
      {{"chat_template.jinja", "{% include 'x' %}"},
       {"chat_template.jinja", "{{ messages | shuffle }}"},
       {"chat_template.jinja", "no message"},
       {"chat_template.jinja", std::string(2 << 20, 'x')},
       {"chat_template.json", "{cut"},
       {"tokenizer_config.json", R"({"chat_template": 7})"},
       {"tokenizer_config.json", R"({"chat_template": [{"name": "rag", "template": ""}]})"}}));
  const TemporaryFolder folder;
  write_bytes(folder / name, bytes);
  const ChatTemplate chat = ChatTemplate::load(folder.path());
  CHECK(chat.exists());
  CHECK_REFUSED(chat.frame("a"), name);
  CHECK_REFUSED(chat.frame("a"), "--chat-template");
}

TEST_CASE("several threads may be the first to use a template") {
  const ChatTemplate chat = ChatTemplate::load(tiny_model("qwen3"));
  std::vector<std::future<std::string>> results(4);
  for (auto& result : results) result = std::async(std::launch::async, [chat] { return chat.render(greeting); });
  for (auto& result : results) CHECK(result.get() == ChatTemplate::load(tiny_model("qwen3")).render(greeting));
}

TEST_CASE("a template from a file replaces the checkpoint's, and fails at once") {
  const TemporaryFolder folder;
  const auto load = [&](const std::string& name, const std::string& bytes) {
    write_bytes(folder / name, bytes);
    return ChatTemplate::load(tiny_model("qwen3"), folder / name);
  };
  const std::string source = "{{ messages[0].content + eos_token }}";
  const std::string in_json = json{{"chat_template", source}}.dump(1);
  for (const ChatTemplate& chat :
       {load("a.jinja", source), load("a.txt", source), load("a.json", in_json), load("b", "\xEF\xBB\xBF" + in_json)}) {
    CHECK(chat.render(greeting) == "hi<|im_end|>");
  }
  CHECK_REFUSED(load("a.jinja", "\n{% if %}"), "a.jinja, line 2");
  CHECK_REFUSED(load("a.json", "{}"), "has no \"chat_template\"");
  CHECK_REFUSED(ChatTemplate::load(tiny_model("qwen3"), folder / "absent"), "absent");
}
