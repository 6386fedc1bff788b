#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <kvpress/core/safetensors.hpp>

#include "support/models.hpp"
#include "support/program.hpp"

using namespace kvpress;
using namespace kvpress::test;

namespace {

Words names_in(const std::filesystem::path& folder) {
  Words names;
  for (const auto& entry : std::filesystem::directory_iterator(folder)) names.push_back(entry.path().filename());
  std::ranges::sort(names);
  return names;
}

/// Flags whose prefill fails, so that any other error came before the prefill.
Words with_failing_prefill(const std::filesystem::path& model) {
  copy_model("qwen3", model);
  kvpress::Safetensors weights = kvpress::read_safetensors(model / "model.safetensors");
  weights.tensors.at("model.layers.0.self_attn.k_proj.weight").fill_(NAN);
  kvpress::write_safetensors(model / "model.safetensors", weights);
  return {"--model", model, "--context", "-", "--press", "knorm", "--budget", "9"};
}

}  // namespace

TEST_CASE("no output overwrites an input, under any of its names") {
  const TemporaryFolder folder;
  const std::string model = folder / "model";
  const std::string text = folder / "text.txt";
  const std::string filters = folder / "filters.safetensors";
  copy_model("qwen3", model);
  write_bytes(text, "The boat comes on Monday.");
  write_bytes(filters, read_bytes(source_dir() / "tests/fixtures/conformance/assets/qfilter.safetensors"));
  create_symlink(std::filesystem::path(text), folder / "link.txt");
  const auto check = [&](const Words& command, const std::string& output) {
    const std::string before = read_bytes(output);
    check_refused(command + Words{output, "--model", model}, "would overwrite the input");
    CHECK(read_bytes(output) == before);
  };
  check({"generate", "--context", folder / "link.txt", "--save-cache"}, text);
  check({"generate", "--save-cache"}, model + "/model.safetensors");
  check({"generate", "--press", fmt::format("adakv(qfilter(path={:?}))", filters), "--save-cache"}, filters);
  check({"inspect", "--context", text, "--html"}, folder / "model/../text.txt");
  check({"profile", "--corpus", text, "--out"}, text);

  write_bytes(folder / "results.jsonl", R"({"context": "c", "question": "q", "answer": "a"})");
  check_refused({"eval", "--model", model, "--data", folder / "results.jsonl", "--out", folder.path()},
                "would overwrite the input");
  write_bytes(folder / "rows.rank0.jsonl", R"({"problem": "p", "think": "t"})");
  const Words rows{"--model", model, "--data", folder / "rows.rank0.jsonl", "--out-jsonl", folder / "rows"};
  check_refused(Words{"teacher"} + rows, "would overwrite the input");
  check_refused(Words{"student", "--method", "full"} + rows, "would overwrite the input");
}

TEST_CASE("an unwritable output and an over-long question are noticed before the prefill") {
  const TemporaryFolder folder;
  write_bytes(folder / "file", "");
  const std::string unwritable = folder / "file/output";
  const std::string long_question(20'000, '7');
  const Words common = with_failing_prefill(folder / "model");
  check_refused(Words{"generate"} + common, "NaN score", "Text");
  check_refused(Words{"generate", "--save-cache", unwritable} + common, "cannot write " + unwritable, "Text");
  check_refused(Words{"inspect", "--html", folder.path()} + common, "cannot write", "Text");
  check_refused(Words{"generate", "--question", "Why?", "--question", long_question} + common, "question 2", "Text");
  check_refused(Words{"inspect", "--question", long_question} + common, "maximum length", "Text");
}

TEST_CASE("a new cache is for its owner alone, and a file that is replaced keeps its mode") {
  using std::filesystem::perms;
  const TemporaryFolder folder;
  const Words model{"--model", tiny_model("qwen3"), "--max-new-tokens", "1"};
  for (const Words& command :
       {Words{"generate", "--save-cache"}, Words{"chat", "--save-cache"}, Words{"inspect", "--html"}}) {
    const std::filesystem::path file = folder / command[0];
    const Words arguments = command + Words{file} +
                            (command[0] == "inspect" ? Words{"--model", tiny_model("qwen3"), "--context", "-"} : model);
    output_of(arguments, "Text\n", "umask 022");
    if (command[0] != "inspect") CHECK(status(file).permissions() == static_cast<perms>(0600));
    for (const int mode : {0600, 0660}) {
      permissions(file, static_cast<perms>(mode));
      output_of(arguments, "Text\n", "umask 022");
      CHECK(status(file).permissions() == static_cast<perms>(mode));
    }
  }
}

TEST_CASE("saving clears the drafts of killed writers, but not that of a live one") {
  const TemporaryFolder folder;
  for (const char* const name : {"cache", "cache.0123abcd.partial", "cache.89abcdef.partial", "cache.mine.partial"})
    write_bytes(folder / name, "some");
  const int live = ::open((folder / "cache.89abcdef.partial").c_str(), O_WRONLY | O_CLOEXEC);
  REQUIRE(::flock(live, LOCK_EX) == 0);
  prefilled(tiny().model(), {}, 5).save(folder / "cache");
  ::close(live);
  CHECK(names_in(folder.path()) == Words{"cache", "cache.89abcdef.partial", "cache.mine.partial"});
}

TEST_CASE("memory grows in proportion to the context, and running out of it is said plainly") {
  const TemporaryFolder folder;
  copy_model("qwen3", folder.path(), {{"max_position_embeddings", 1 << 20}, {"num_hidden_layers", 1}});
  Safetensors weights = read_safetensors(tiny_model("qwen3") / "model.safetensors");
  std::erase_if(weights.tensors, [](const auto& entry) {
    return entry.first.starts_with("model.layers.") && !entry.first.starts_with("model.layers.0.");
  });
  write_safetensors(folder / "model.safetensors", weights);
  const auto run = [&](const std::string& press, size_t digits) {
    return run_program({"generate", "--model", folder.path(), "--context", "-", "--threads", "1", "--max-new-tokens",
                        "0", "--press", press, "--compression-ratio", "0.5"},
                       std::string(digits, '7'), "ulimit -d 700000");
  };
  // All pairs of an evicted and a kept entry would take 900 MB.
  CHECK(run("merging(knorm)", 30'000).status == 0);
  const Outcome too_much = run("none", 1'000'000);
  CHECK(too_much.status == 1);
  CHECK_THAT(too_much.err, Catch::Matchers::ContainsSubstring("out of memory"));
}
