#include <fmt/format.h>

#include "cli/flags.hpp"
#include "cli/terminal.hpp"
#include "text/text.hpp"

namespace kvpress::cli {
namespace {

constexpr std::string_view demo_document =
#include "demo_document.inc"
    ;

struct Question {
  const char* text;
  const char* answer_prefix;
};

constexpr std::array questions{
    Question{"What is the name of the station's cat?", "The station's cat is called"},
    Question{"On which day of the week does the supply boat come?", "The supply boat comes every"},
    Question{"What colour is the door of the generator shed?", "The door of the generator shed is painted"}};

constexpr std::array<std::pair<const char*, double>, 5> demo_settings{
    {{"none", 0}, {"streaming_llm", 0.5}, {"adakv(snapkv)", 0.5}, {"keydiff", 0.75}, {"compactor", 0.75}}};

class Demo {
 public:
  void add_flags(CLI::App& app) { model_.add_to(app); }

  void run() const {
    const Pipeline pipeline = model_.load_pipeline();
    const Context whole = prefill(pipeline);
    print(fmt::format("{} reads a station handbook of {} tokens. Each press compresses it before it sees a question.\n",
                      printable(model_.name), whole.session.tokens_seen()));
    std::vector<Context> contexts;
    contexts.reserve(demo_settings.size());
    for (const auto& [spec, ratio] : demo_settings)
      contexts.push_back({whole.session.fork_with(make_press(spec, Budget::ratio(ratio)))});

    for (const Question& question : questions) {
      Table table({"press", "ratio", "cache", "tok/s", "answer"}, "lrrrl");
      for (size_t i = 0; i < demo_settings.size(); ++i) {
        const Answer answer =
            pipeline.answer(contexts[i], fmt::format("\n\n{}", question.text),
                            {.generate = {.max_new_tokens = 12}, .answer_prefix = question.answer_prefix});
        const auto steps = static_cast<double>(answer.tokens.size() - 1);
        table.add({demo_settings[i].first, fmt::format("{:.2f}", demo_settings[i].second),
                   format_bytes(contexts[i].session.stats().bytes),
                   steps > 0 ? fmt::format("{:.0f}", steps / answer.decode_seconds) : "-",
                   std::string(detail::trim(answer.text.substr(0, answer.text.find_first_of(".,\n"))))});
      }
      print(fmt::format("\n{} {} ...\n", question.text, question.answer_prefix));
      table.show();
    }
  }

 private:
  static Context prefill(const Pipeline& pipeline) {
    ProgressBar bar("prefill");
    Needs needs;
    for (const auto& setting : demo_settings) {
      if (const AnyPress press = make_press(setting.first)) needs.include(press->needs());
    }
    return pipeline.compress(demo_document, {}, {.session = {.record = needs}, .progress = bar.callback()});
  }

  ModelFlags model_{.name = "HuggingFaceTB/SmolLM2-135M-Instruct"};
};

}  // namespace

void add_demo(CLI::App& program) { add_command<Demo>(program, "demo", "Compare presses on a bundled document"); }

}  // namespace kvpress::cli
