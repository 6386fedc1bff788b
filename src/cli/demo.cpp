#include <fmt/format.h>

#include "cli/flags.hpp"
#include "cli/terminal.hpp"
#include "text/unicode.hpp"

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
    Question{"What colour is the door of the generator shed?", "The door of the generator shed is painted"},
    Question{"How long is the longest wait for the boat on record?", "The longest wait on record is"}};

constexpr std::array demo_presses{"none", "streaming_llm(compression_ratio=0.75)", "compactor(compression_ratio=0.75)",
                                  "auto(shrink=8)", "auto(shrink=14)"};

class Demo {
 public:
  void add_flags(CLI::App& app) { model_.add_to(app); }

  void run() const {
    const Pipeline pipeline = model_.load_pipeline();
    std::vector<Context> contexts;
    contexts.reserve(demo_presses.size());
    for (const char* const spec : demo_presses) {
      ProgressBar bar(spec);
      contexts.push_back(pipeline.compress(demo_document, make_press(spec), {.progress = bar.callback()}));
    }
    print(fmt::format("{} reads a station handbook of {} tokens. Each press compresses it before it sees a question.\n",
                      printable(model_.setup.model), contexts.front().session.tokens_seen()));
    for (const Question& question : questions) compare(pipeline, contexts, question);
  }

 private:
  static void compare(const Pipeline& pipeline, const std::vector<Context>& contexts, const Question& question) {
    ResultTable table{{"press", "cache", "smaller", "tok/s", "answer"}, "lrrrl"};
    for (size_t i = 0; i < contexts.size(); ++i) {
      const Answer answer =
          pipeline.answer(contexts[i], fmt::format("\n\n{}", question.text),
                          {.generate = {.max_new_tokens = 12}, .answer_prefix = question.answer_prefix});
      const CacheStats stats = contexts[i].session.stats();
      const auto steps = static_cast<double>(answer.tokens.size() - 1);
      table.rows.push_back(
          {demo_presses[i], format_bytes(stats.bytes),
           fmt::format("{:.1f}x", static_cast<double>(stats.uncompressed_bytes) / static_cast<double>(stats.bytes)),
           steps > 0 ? fmt::format("{:.0f}", steps / answer.decode_seconds) : "-",
           std::string(detail::trim(answer.text.substr(0, answer.text.find_first_of(".,\n"))))});
    }
    print(fmt::format("\n{} {} ...\n", question.text, question.answer_prefix));
    show(table);
  }

  ModelFlags model_{.setup = {.model = "HuggingFaceTB/SmolLM2-135M-Instruct"}};
};

}  // namespace

void add_demo(CLI::App& program) { add_command<Demo>(program, "demo", "Compare presses on a bundled document"); }

}  // namespace kvpress::cli
