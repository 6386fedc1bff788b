#include <unistd.h>

#include "cli/flags.hpp"
#include "cli/outputs.hpp"
#include "cli/pages/html.hpp"
#include "cli/terminal.hpp"
#include "core/files.hpp"
#include "pipeline/prompt_encoder.hpp"

namespace kvpress::cli {
namespace {

/// Which heads kept which tokens of a context.
class Inspection {
 public:
  Inspection(const Tokenizer& tokenizer, std::span<const TokenId> tokens, const Session& session)
      : kept_(session.kept()), stats_(session.stats()), spec_(session.press().spec()), holders_(tokens.size()) {
    TextStream stream(tokenizer, /*keep_special=*/true);
    for (const TokenId token : tokens) pieces_.push_back(stream.push(token));
    if (!pieces_.empty()) pieces_.back() += stream.finish();
    for (const auto& layer : kept_) {
      for (const std::vector<int32_t>& head : layer) {
        for (const int32_t token : head) {
          if (token < std::ssize(holders_)) ++holders_[token];
        }
      }
    }
  }

  void show(bool coloured) const {
    print(printable(summary()) + "\n\n");
    coloured ? show_coloured() : show_plain();
    std::vector<std::string> header{"layer"};
    for (size_t head = 0; head < kept_[0].size(); ++head) header.push_back(fmt::format("head {}", head));
    Table table(header, std::string(header.size(), 'r'));
    for (size_t layer = 0; layer < kept_.size(); ++layer) {
      std::vector<std::string> row{std::to_string(layer)};
      for (const auto& head : kept_[layer])
        row.push_back(fmt::format("{} {}", head.size(), shade(share_of_tokens(head))));
      table.add(row);
    }
    print("\nEntries per layer and head\n");
    table.show();
  }

  std::string html() const {
    std::string body =
        fmt::format("<p>{}</p>\n<h2>Tokens, by the share of heads that kept them</h2>\n<p>", escape(summary()));
    for (const int percent : {0, 25, 50, 75, 100})
      body += fmt::format("<span {}>&nbsp;{}%&nbsp;</span> ", paint(percent / 100.0), percent);
    body += "</p>\n<div class=\"text\">";
    for (size_t i = 0; i < pieces_.size(); ++i) {
      body += fmt::format(R"(<span {} title="token {}: {} of {} heads">{}</span>)", paint(share_of_heads(i)), i,
                          holders_[i], stats_.heads, escape(pieces_[i]));
    }
    body += "</div>\n<h2>Entries per layer and head</h2>\n<div class=\"scroll\"><table>\n<tr><th>layer</th>";
    for (size_t head = 0; head < kept_[0].size(); ++head) body += fmt::format("<th>head {}</th>", head);
    for (size_t layer = 0; layer < kept_.size(); ++layer) {
      body += fmt::format("</tr>\n<tr><td>{}</td>", layer);
      for (const auto& head : kept_[layer])
        body += fmt::format("<td {}>{}</td>", paint(share_of_tokens(head)), head.size());
    }
    return html_page("What the cache kept", body + "</tr>\n</table></div>\n");
  }

 private:
  /// From white to an amber that black text stays readable on.
  static std::array<int, 3> colour(double share) {
    return {255, static_cast<int>(255 - 115 * share), static_cast<int>(255 - 255 * share)};
  }

  static std::string paint(double share) {
    const auto [red, green, blue] = colour(share);
    return fmt::format(R"(style="background:#{:02x}{:02x}{:02x}")", red, green, blue);
  }

  static std::string_view shade(double share) {
    constexpr std::array<std::string_view, 5> shades{"·", "░", "▒", "▓", "█"};
    return shades[share == 0 ? 0 : 1 + static_cast<size_t>(std::min(3.0, 4 * share))];
  }

  double share_of_heads(size_t token) const {
    return static_cast<double>(holders_[token]) / static_cast<double>(stats_.heads);
  }
  double share_of_tokens(const std::vector<int32_t>& head) const {
    return static_cast<double>(head.size()) / static_cast<double>(std::max<int64_t>(stats_.tokens, 1));
  }

  std::string summary() const {
    return fmt::format("{} evicted {:.0f}% of the entries of {} tokens: {} in place of {}.", spec_,
                       100 * stats_.compression_ratio(), stats_.tokens, format_bytes(stats_.bytes),
                       format_bytes(stats_.uncompressed_bytes));
  }

  void show_coloured() const {
    std::string text = "The stronger the colour, the more heads kept a token.\n\n";
    for (size_t i = 0; i < pieces_.size(); ++i) {
      const auto [red, green, blue] = colour(share_of_heads(i));
      text += fmt::format("\x1b[30;48;2;{};{};{}m", red, green, blue);
      for (const char c : printable(pieces_[i])) text += c == '\n' ? std::string("\x1b[0m\n") : std::string(1, c);
    }
    print(text + "\x1b[0m\n");
  }

  void show_plain() const {
    print("Under each token, the share of heads that kept it: · none, ░ ▒ ▓ █ by quarters.\n\n");
    std::string line;
    std::string shades;
    int64_t columns = 0;
    for (size_t i = 0; i < pieces_.size(); ++i) {
      for (const char c : printable(pieces_[i], true)) {
        line += c;
        if ((c & 0xC0) == 0x80) continue;
        shades += shade(share_of_heads(i));
        ++columns;
      }
      if (columns < 90 && i + 1 < pieces_.size()) continue;
      print(fmt::format("{}\n{}\n", std::exchange(line, ""), std::exchange(shades, "")));
      columns = 0;
    }
  }

  KeptTokens kept_;
  CacheStats stats_;
  std::string spec_;
  std::vector<int64_t> holders_;
  std::vector<std::string> pieces_;
};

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
    if (question_) detail::PromptEncoder(pipeline).check_fit("the question", std::ssize(tokens), *question_, "", false);
    if (!html_file_.empty())
      Inputs().add(context_file_).add(press_.plugins.files).add(pipeline).add(press).check_output(html_file_);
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
    if (!html_file_.empty()) detail::write_atomically(html_file_, inspection.html());
    inspection.show(colour_ == "always" ||
                    (colour_ == "auto" && isatty(STDOUT_FILENO) != 0 && std::getenv("NO_COLOR") == nullptr));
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
