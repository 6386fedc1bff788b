// Each way in which models think, or do not, through teacher, student, score and eval.
#include <kvpress/core/safetensors.hpp>

#include "support/models.hpp"
#include "support/program.hpp"

using namespace kvpress;
using namespace kvpress::test;

namespace {

enum class Tags { special, added, absent };

struct Case {
  std::string name;
  Tags tags;
  std::string template_end;
  Words reply;  ///< Distinct tokens, of which the last may be the stop token.
  std::string thinking;
  std::string think;
  std::string answer;
};

/// Returns the ids of the reply's tokens, which the tokenizer gains if it lacks them.
std::vector<int64_t> write_tokenizer(const std::filesystem::path& file, const Case& model) {
  json tokenizer = read_json(file);
  json& added = tokenizer["added_tokens"];
  const json pattern = added.back();
  added.erase(added.end() - 2, added.end());  // The think tags
  auto ids = tokenizer["model"]["vocab"].get<std::map<std::string, int64_t>>();
  const auto id_of = [&](const std::string& token, bool special) {
    if (ids.emplace(token, std::ssize(ids)).second) {
      added.push_back(pattern);
      added.back().update({{"id", ids.at(token)}, {"content", token}, {"special", special}});
    }
    return ids.at(token);
  };
  for (const char* const tag : {"<think>", "</think>"}) {
    if (model.tags != Tags::absent) id_of(tag, model.tags == Tags::special);
  }
  std::vector<int64_t> reply;
  for (const std::string& token : model.reply) reply.push_back(id_of(token, false));
  write_bytes(file, tokenizer.dump());
  return reply;
}

/// A model that gives the case's reply to any prompt: its layers add nothing, and each token leads to the next.
void write_parrot(const std::filesystem::path& folder, const Case& model) {
  copy_model("qwen2", folder, {{"tie_word_embeddings", false}});
  write_bytes(folder / "chat_template.jinja", "{{ messages[0].content }}{{ '\\nA:" + model.template_end + "' }}");
  const std::vector<int64_t> reply = write_tokenizer(folder / "tokenizer.json", model);
  Safetensors weights = read_safetensors(folder / "model.safetensors");
  for (auto& [name, tensor] : weights.tensors) tensor = at::full_like(tensor, name.find("norm") != name.npos ? 1 : 0);
  const at::Tensor embeddings = weights.tensors.at("model.embed_tokens.weight");
  const at::Tensor head = weights.tensors["lm_head.weight"] = at::zeros_like(embeddings);
  embeddings.select(1, 0).fill_(1);
  for (int64_t place = 0; place < std::ssize(reply); ++place) {
    head[reply[place]][place] = 4;
    embeddings[reply[place]].zero_()[place + 1] = 1;
  }
  write_safetensors(folder / "model.safetensors", weights);
}

std::vector<Case> cases() {
  const std::string stop = "<|im_end|>";
  const Words thinks{"<think>", "4", "2", "?", "</think>", "7", stop};
  return {{"special tags", Tags::special, "", thinks, "finished", "42?", "7"},
          {"added tags", Tags::added, "", thinks, "finished", "42?", "7"},
          {"spelt tags", Tags::absent, "", {"<th", "ink>4", "2", "?</", "think>", "7", stop}, "finished", "42?", "7"},
          {"the template opens",
           Tags::special,
           "<think>\\n",
           {"4", "2", "?", "</think>", "7", stop},
           "finished",
           "42?",
           "7"},
          {"only a closing tag", Tags::added, "", {"4", "2", "?", "</think>", "7", stop}, "finished", "42?", "7"},
          {"never thinks", Tags::added, "", {"7", stop}, "none", "7", "7"},
          {"has no tags", Tags::absent, "", {"7", stop}, "none", "7", "7"},
          {"the template closes", Tags::added, "<think></think>\\n", {"7", stop}, "none", "7", "7"},
          {"cut off", Tags::special, "", {"<think>", "4", "2", "?", "7"}, "cut_off", "42?7", ""},
          {"cut off in spelt tags", Tags::absent, "", {"<th", "ink>4", "2", "?", "7"}, "cut_off", "42?7", ""},
          {"stops while thinking", Tags::added, "<think>\\n", {"4", "2", "?", "7", stop}, "cut_off", "42?7", ""}};
}

}  // namespace

TEST_CASE("only what follows the thinking is an answer") {
  const Case model = GENERATE(from_range(cases()));
  CAPTURE(model.name);
  const TemporaryFolder folder;
  write_parrot(folder / "model", model);
  const std::string length = std::to_string(model.reply.size());
  const bool is_cut_off = model.thinking == "cut_off";
  const bool thinks = model.thinking != "none";

  write_bytes(folder / "problem.jsonl", R"({"problem": "Three plus four.", "answer": 7})");
  output_of({"teacher", "--model", folder / "model", "--data", folder / "problem.jsonl", "--out-jsonl", folder / "t",
             "--teacher-decode-tokens", length});
  const json trace = read_json_lines(folder / "t.rank0.jsonl").at(0);
  CHECK(trace["think"] == model.think);
  CHECK(trace["teacher_text"] == (thinks ? model.answer : ""));
  CHECK((trace["meta"]["thinking"] == model.thinking && trace["meta"]["truncated"] == is_cut_off));
  CHECK(json::parse(output_of({"score", "--json", folder / "t.rank0.jsonl"}))["accuracy"] == (is_cut_off ? 0 : 1));

  output_of({"student", "--model", folder / "model", "--data", folder / "t.rank0.jsonl", "--out-jsonl", folder / "s",
             "--method", "full", "--student-decode-tokens", "1"});
  const json student = read_json_lines(folder / "s.rank0.jsonl").at(0)["meta"];
  const std::string ending = thinks ? "<think>\n" : model.template_end.empty() ? "" : "<think></think>\n";
  const std::string prompt = trace["meta"]["prompt"].get<std::string>() + "\nA:" + ending;
  CHECK(student["think_tags"] == thinks);
  CHECK(student["prompt_tokens"] == Tokenizer::load(folder / "model/tokenizer.json").encode(prompt).size());

  write_bytes(folder / "rows.jsonl",
              R"({"context": "A guess.", "answer": "42"} {"context": "The end.", "answer": "7"})");
  const Outcome eval = run_program({"eval", "--model", folder / "model", "--data", folder / "rows.jsonl", "--out",
                                    folder / "eval", "--max-new-tokens", length});
  REQUIRE(eval.status == 0);
  const std::vector<json> samples = read_json_lines(folder / "eval/samples.jsonl");
  CHECK((samples.front()["score"] == 0 && samples.back()["score"] == (is_cut_off ? 0 : 1)));
  CHECK((eval.err.find("still thinking") != std::string::npos) == is_cut_off);
}

TEST_CASE("what continues an answer prefix is an answer, though the template opens the thinking") {
  const TemporaryFolder folder;
  write_parrot(folder / "model", {.tags = Tags::added, .template_end = "<think>\\n", .reply = {"7", "<|im_end|>"}});
  write_bytes(folder / "rows.jsonl", R"({"context": "A text.", "answer_prefix": "It is ", "answer": "7"})");
  output_of({"eval", "--model", folder / "model", "--data", folder / "rows.jsonl", "--out", folder / "eval"});
  CHECK(read_json_lines(folder / "eval/results.jsonl").at(0)["score"] == 1);
}

TEST_CASE("score finds the answer in rows of the first release and of other tools") {
  const auto meta = [](bool tags, const char* finish) {
    return json{{"format_version", 1}, {"mode", "math"},    {"role", "teacher"},      {"input", json::object()},
                {"think_tags", tags},  {"truncated", tags}, {"finish_reason", finish}};
  };
  const TemporaryFolder folder;
  for (auto [row, accuracy] : std::vector<std::pair<json, int>>{
           {{{"think", "7"}, {"meta", meta(true, "stop")}}, 1},  // It has the tokens, and never thinks.
           {{{"think", "7"}, {"meta", meta(true, "length")}}, 0},
           {{{"think", "5"}, {"teacher_text", "7"}, {"meta", meta(false, "stop")}}, 1},
           {{{"teacher_text", R"(<think>\boxed{5}</think>7)"}}, 1},
           {{{"teacher_text", R"(<think>\boxed{7})"}}, 0},
           {{{"student_text", R"(<think>\boxed{5}</think>7)"}}, 1},
           {{{"student_text", R"(7 <think>\boxed{5})"}}, 1},
           {{{"student_text", "7\n</think>"}}, 1}}) {
    CAPTURE(row);
    row.emplace("think", "");
    row["answer"] = 7;
    write_bytes(folder / "rows.jsonl", row.dump());
    CHECK(json::parse(output_of({"score", "--json", folder / "rows.jsonl"}))["accuracy"] == accuracy);
  }
}
