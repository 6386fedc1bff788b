#pragma once

#include "support/problems.hpp"
#include "support/program.hpp"

namespace kvpress::test {

/// A folder for an evaluation's inputs, with its output in `out`.
struct Sweep {
  TemporaryFolder folder;
  std::string model = tiny_model("qwen3");

  Words command(const Words& flags) const {
    return Words{"eval", "--model", model, "--dtype", "float32", "--out", folder / "out"} + flags;
  }

  /// On the tests' own device, since rounding magnifies the least difference between two.
  Outcome run(const Words& flags) const {
    const bool pretends = !device().is_cpu() && exists(binary_dir() / "lib/libpretend_gpu.so");
    Outcome outcome = run_program(command(flags + Words{"--device", device().str()}), "",
                                  pretends ? "export LD_PRELOAD=libpretend_gpu.so" : "");
    CAPTURE(flags, outcome.err);
    REQUIRE(outcome.status == 0);
    return outcome;
  }

  void refuses(const Words& flags, const std::string& cause) const { check_refused(command(flags), cause); }

  std::string file(const std::string& name, const std::string& bytes) const {
    write_bytes(folder / name, bytes);
    return folder / name;
  }

  std::vector<json> results() const { return read_json_lines(folder / "out/results.jsonl"); }
  std::vector<json> lines() const { return read_json_lines(folder / "out/samples.jsonl"); }

  /// All of each line but its times, by what it measures.
  std::map<json, json> outcomes() const {
    std::map<json, json> all;
    for (json line : lines()) {
      for (const char* const time : {"compress_s", "decode_s", "decode_steps"}) line.erase(time);
      all[{line["spec"], line["cache_dtype"], line["sample"]}] = line;
    }
    return all;
  }
};

}  // namespace kvpress::test
