#include "cli/prototypes.hpp"

#include "cli/flags.hpp"
#include "cli/terminal.hpp"
#include "data/records.hpp"

namespace kvpress::cli {
namespace {

class ProfileCommand {
 public:
  void add_flags(CLI::App& app) {
    model_.add_to(app);
    app.add_option("--corpus,--data", files_, "Text files, or JSON Lines with a text or context field")->required();
    add_encoding_flag(app, encoding_);
    app.add_option("--out", out_, "The safetensors file to write")->required();
    add_count(app, "--length", options_.length, 2, "Tokens in a passage");
    add_count(app, "--passages", options_.max_passages, 1, "The most to sample");
    add_count(app, "--clusters", options_.clusters, 1, "Prototypes for each head");
    app.add_option("--seed", options_.seed, "For sampling passages")->capture_default_str();
  }

  void run() {
    std::vector<std::string> texts;
    for (const std::string& file : files_) {
      if (!file.ends_with(".jsonl")) {
        texts.push_back(read_input(file, encoding_));
        continue;
      }
      for (const detail::Record& record : detail::read_records(file, encoding_))
        texts.push_back(record.text({"text", "context"}));
    }
    const Pipeline pipeline = model_.load_pipeline();
    detail::Inputs().add(files_).add(pipeline).check_output(out_);
    ProgressBar bar("profile");
    options_.progress = bar.callback();
    save_profile(out_, build_profile(pipeline, texts, options_));
    note(fmt::format("wrote {0}; use it as --press 'triattention(path={0:?})' or 'proactive(prototype_path={0:?})'",
                     out_));
  }

 private:
  ModelFlags model_;
  ProfileOptions options_;
  std::vector<std::string> files_;
  std::string encoding_;
  std::string out_;
};

}  // namespace

void add_profile(CLI::App& program) {
  add_command<ProfileCommand>(program, "profile",
                              "Measure a model on ordinary text, for the presses triattention and proactive");
}

}  // namespace kvpress::cli
