#include <unistd.h>

#include "cli/flags.hpp"
#include "cli/terminal.hpp"
#include "prompt/document_prompt.hpp"
#include "sweep/inspection.hpp"

namespace kvpress::cli {
namespace {

using detail::Inspection;

std::string_view shade(double share) {
  constexpr std::array<std::string_view, 5> shades{"·", "░", "▒", "▓", "█"};
  return shades[share == 0 ? 0 : 1 + static_cast<size_t>(std::min(3.0, 4 * share))];
}

void show_coloured(const Inspection& inspection) {
  const std::vector<std::string>& pieces = inspection.pieces();
  std::string text = "The stronger the colour, the more heads kept a token.\n\n";
  for (size_t i = 0; i < pieces.size(); ++i) {
    const auto [red, green, blue] = Inspection::colour(inspection.share_of_heads(i));
    text += fmt::format("\x1b[30;48;2;{};{};{}m", red, green, blue);
    for (const char c : printable(pieces[i])) text += c == '\n' ? std::string("\x1b[0m\n") : std::string(1, c);
  }
  print(text + "\x1b[0m\n");
}

void show_plain(const Inspection& inspection) {
  const std::vector<std::string>& pieces = inspection.pieces();
  print("Under each token, the share of heads that kept it: · none, ░ ▒ ▓ █ by quarters.\n\n");
  std::string line;
  std::string shades;
  int64_t columns = 0;
  for (size_t i = 0; i < pieces.size(); ++i) {
    for (const char c : printable(pieces[i], true)) {
      line += c;
      if ((c & 0xC0) == 0x80) continue;
      shades += shade(inspection.share_of_heads(i));
      ++columns;
    }
    if (columns < 90 && i + 1 < pieces.size()) continue;
    print(fmt::format("{}\n{}\n", std::exchange(line, ""), std::exchange(shades, "")));
    columns = 0;
  }
}

void show_inspection(const Inspection& inspection, bool coloured) {
  const KeptTokens& kept = inspection.kept();
  print(printable(inspection.summary()) + "\n\n");
  coloured ? show_coloured(inspection) : show_plain(inspection);
  ResultTable table{{"layer"}, std::string(1 + inspection.most_heads(), 'r')};
  for (size_t head = 0; head < inspection.most_heads(); ++head) table.header.push_back(fmt::format("head {}", head));
  for (size_t layer = 0; layer < kept.size(); ++layer) {
    std::vector<std::string>& cells = table.rows.emplace_back(1, std::to_string(layer));
    for (const auto& head : kept[layer])
      cells.push_back(fmt::format("{} {}", head.size(), shade(inspection.share_of_tokens(head))));
  }
  print("\nEntries per layer and head\n");
  show(table);
}

class Inspect {
 public:
  void add_flags(CLI::App& app) {
    model_.add_to(app);
    model_.add_prompt_flags_to(app);
    app.add_option("--context", context_file_, "A text file, or - for standard input")->required();
    add_encoding_flag(app, encoding_);
    app.add_option("--question", question_, "Fed after the context, for presses that act only then");
    press_.add_to(app);
    cache_.add_to(app);
    app.add_option("--html,--out", html_file_, "Also write a page");
    app.add_option("--color", colour_, "auto, always or never")->check(CLI::IsMember({"auto", "always", "never"}));
  }

  void run() const {
    const AnyPress press = press_.make();
    const std::string document = read_input(context_file_, encoding_);
    const Pipeline pipeline = model_.load_pipeline();
    std::vector<TokenId> tokens = pipeline.context_tokens(document);
    if (question_) detail::DocumentPrompt(pipeline).check_fit("the question", std::ssize(tokens), *question_, "");
    if (!html_file_.empty())
      detail::Inputs().add(context_file_).add(press_.plugins.files).add(pipeline).add(press).check_output(html_file_);
    Context context = [&] {
      ProgressBar bar("prefill");
      CompressOptions options = cache_.options();
      options.progress = bar.callback();
      return pipeline.compress(document, bind_press(press, pipeline.model()), options);
    }();
    if (question_) {
      GenerationRequest request = pipeline.request(std::move(context), *question_, {.generate = {.max_new_tokens = 1}});
      tokens.insert(tokens.end(), request.question.begin(), request.question.end());
      context = {generate(pipeline.model(), std::move(request)).session};
    } else if (press && !press->schedule().context) {
      warn(press.spec() + " leaves the context whole; give --question to see it act");
    }
    warn_all(context.session);
    const Inspection inspection(pipeline.tokenizer(), tokens, context.session);
    if (!html_file_.empty()) inspection.write_page(html_file_);
    show_inspection(inspection, colour_ == "always" || (colour_ == "auto" && isatty(STDOUT_FILENO) != 0 &&
                                                        std::getenv("NO_COLOR") == nullptr));
  }

 private:
  ModelFlags model_;
  PressFlags press_;
  CacheFlags cache_;
  std::string context_file_;
  std::string encoding_;
  std::optional<std::string> question_;
  std::string html_file_;
  std::string colour_ = "auto";
};

}  // namespace

void add_inspect(CLI::App& program) {
  add_command<Inspect>(program, "inspect", "Show which tokens of a context a press keeps");
}

}  // namespace kvpress::cli
