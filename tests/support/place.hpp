#pragma once

#include <kvpress/core/safetensors.hpp>

#include "support/models.hpp"
#include "support/program.hpp"

namespace kvpress::test {

/// A working folder with its own copy of a model.
struct Place {
  TemporaryFolder folder;

  Place() {
    copy_model("qwen3", folder / "model");
    write_rows("problems.jsonl", {{{"problem", "One?"}, {"answer", 1}},
                                  {{"problem", "Two?"}, {"answer", 2}},
                                  {{"problem", "Three?"}, {"answer", 3}}});
  }

  void write_rows(const std::string& file, const std::vector<json>& rows) const {
    std::string content;
    for (const json& row : rows) content += row.dump() + "\n";
    write_bytes(folder / file, content);
  }

  std::vector<json> rows(const std::string& file) const { return read_json_lines(folder / file); }

  void patch(const std::string& file, const json& change) const {
    json all = read_json(folder / file);
    all.merge_patch(change);
    write_bytes(folder / file, all.dump());
  }

  Outcome run(const Words& words, const std::string& prelude = "") const {
    return run_program(words, "", prelude, folder.path());
  }

  Outcome must(const Words& words, const std::string& prelude = "") const {
    Outcome outcome = run(words, prelude);
    CAPTURE(words, outcome.err);
    REQUIRE(outcome.status == 0);
    return outcome;
  }

  /// Also checks that no file of the output changes.
  void refuses(const Words& words, const std::string& cause, const std::string& prelude = "") const {
    const auto outputs = [&] {
      std::map<std::string, std::string> files;
      for (const auto& entry : std::filesystem::recursive_directory_iterator(folder / "out"))
        files[entry.path()] = read_bytes(entry.path());
      return files;
    };
    const auto before = outputs();
    const Outcome outcome = run(words, prelude);
    CAPTURE(words);
    CHECK(outcome.status == 2);
    CHECK_THAT(outcome.err, Catch::Matchers::ContainsSubstring(cause));
    CHECK(outputs() == before);
  }

  std::vector<json> scores(const Words& files) const {
    write_bytes(folder / "printed", must(Words{"score", "--json"} + files).out);
    return rows("printed");
  }

  /// "press at ratio" for each line of an evaluation's results.
  Words presses() const {
    Words names;
    for (const json& line : rows("out/results.jsonl"))
      names.push_back(line["press"].get<std::string>() + " at " + line["compression_ratio"].dump());
    return names;
  }
};

inline Words teacher(const std::string& model = "model", const std::string& data = "problems.jsonl",
                     const std::string& out = "out/teacher") {
  return {"teacher", "--model", model,     "--data",          data, "--out-jsonl",
          out,       "--dtype", "float32", "--decode-tokens", "12"};
}

inline Words student(const std::string& out = "out/student", const std::string& method = "knorm") {
  return {"student",     "--model",  "model",   "--data",          "out/teacher.rank0.jsonl",
          "--out-jsonl", out,        "--dtype", "float32",         "--mem-len",
          "4",           "--method", method,    "--decode-tokens", "4"};
}

inline void scale_tensors(const std::filesystem::path& file) {
  Safetensors contents = read_safetensors(file);
  contents.tensors.begin()->second = contents.tensors.begin()->second * 2;
  write_safetensors(file, contents);
}

}  // namespace kvpress::test
