#include <unistd.h>

#include <iostream>
#include <sstream>

#include "cli/answer_flags.hpp"
#include "cli/reply_stream.hpp"
#include "cli/terminal.hpp"
#include "core/fail.hpp"

namespace kvpress::cli {
namespace {

class Chat {
 public:
  void add_flags(CLI::App& app) {
    flags_.add_to(app);
    CLI::Option* const json = app.add_flag("--json", json_, "Print a line of JSON for each turn");
    app.add_flag("--show-kept", show_kept_, "List the tokens that each head kept")->needs(json);
  }

  void run() {
    if (std::ranges::count(flags_.context_files, "-", &AnswerFlags::ContextFile::name) > 0)
      throw InputError("chat reads its turns from standard input, so a document must be a file");
    const AnyPress press = flags_.make_press();
    const std::vector<Document> documents = flags_.read_documents();
    const Pipeline pipeline = flags_.model.load_pipeline();
    const AnyPress bound = bind_press(press, pipeline.model());
    flags_.check_save_file(pipeline, bound, detail::Inputs().add("-"));
    // Turns from a file are decoded as a whole, like any other file. Others are answered as they come.
    std::optional<std::istringstream> saved_turns;
    if (std::filesystem::is_regular_file("/dev/stdin")) saved_turns.emplace(read_input("-", flags_.encoding));
    Conversation conversation = open(pipeline, bound, documents);
    warn_all(conversation.session());

    const CaughtSignals signals;
    if (!documents.empty()) try_to_save(conversation);
    std::signal(SIGPIPE, SIG_IGN);  // A reader that leaves is then an error, after which the chat is saved.
    try {
      take_turns(conversation, saved_turns ? *saved_turns : std::cin);
    } catch (const std::exception&) {
      leave(conversation);  // The turns before the one that failed are not lost.
      throw;
    }
    leave(conversation);
  }

 private:
  Conversation open(const Pipeline& pipeline, const AnyPress& press, const std::vector<Document>& documents) {
    CompressOptions options = flags_.compress_options();
    options.progress = [this](double) {
      if (CaughtSignals::peek() != 0) turn_stop_.request_stop();
    };
    if (flags_.load_file.empty() && documents.empty()) return {pipeline, press, options};
    if (flags_.load_file.empty()) {
      // Before the documents, so that a press that cannot follow a chat is refused at once.
      const Conversation unused(pipeline, press, options);
      ProgressBar bar("prefill");
      CompressOptions with_progress = options;
      with_progress.progress = bar.callback();
      return Conversation::from_context(pipeline, pipeline.compress_documents(documents, press, with_progress),
                                        options);
    }
    Conversation resumed = Conversation::load(pipeline, flags_.load_file, options, [&](const std::string& saved) {
      return flags_.saved_press(saved, press, pipeline.model());
    });
    resumed.add_documents(documents);
    return resumed;
  }

  void take_turns(Conversation& conversation, std::istream& input) {
    const bool is_typed = isatty(STDIN_FILENO) != 0;
    const std::string encoding = is_typed || &input != &std::cin ? "" : flags_.encoding;
    std::string line;
    for (int64_t number = 1; CaughtSignals::peek() == 0; ++number) {
      if (is_typed) std::cerr << "> " << std::flush;
      if (!std::getline(input, line) || CaughtSignals::peek() != 0) break;
      try {
        // A carriage return ends a line too.
        std::istringstream turns(decode_text(line, "the turn", encoding));
        for (std::string turn; CaughtSignals::peek() == 0 && std::getline(turns, turn, '\r');)
          take_turn(conversation, turn);
      } catch (const InputError& error) {
        if (!is_typed) detail::fail("line {} of standard input: {}", number, error.what());
        note(std::string("error: ") + error.what());
      }
      if (CaughtSignals::peek() == SIGINT) CaughtSignals::take();  // It has ended the reply, and no more.
    }
  }

  void take_turn(Conversation& conversation, const std::string& text) {
    if (text.find_first_not_of(" \t") == std::string::npos) return;
    turn_stop_ = {};
    AnswerOptions options = streamed({flags_.generate}, !json_, turn_stop_);
    // If no one can read the reply any more, it ends there, and stays in the chat.
    std::exception_ptr output_error;
    options.on_text = [&, show = options.on_text](std::string_view piece) {
      try {
        show(piece);
      } catch (const Error&) {
        output_error = std::current_exception();
        turn_stop_.request_stop();
      }
    };
    const Answer answer = conversation.say(text, options);
    try_to_save(conversation);
    if (output_error) std::rethrow_exception(output_error);
    if (json_) {
      print_json(describe_answer(answer, show_kept_));
    } else {
      print("\n");
    }
    warn_all(answer.session);
    warn_all(conversation.session());
  }

  /// A failure does not end the chat, whose turns would then be lost for certain.
  void try_to_save(const Conversation& conversation) {
    if (flags_.save_file.empty()) return;
    try {
      is_saved_ = false;
      conversation.save(flags_.save_file);
      is_saved_ = true;
    } catch (const Error& error) {
      note(fmt::format("warning: the chat is not saved yet: {}", error.what()));
    }
  }

  void leave(const Conversation& conversation) const {
    if (!flags_.save_file.empty() && !is_saved_) conversation.save(flags_.save_file);
    if (json_ || !conversation.session().press()) return;
    summarize_choices(conversation.session().choices());
    summarize_cache("conversation", conversation.session().stats());
  }

  AnswerFlags flags_;
  std::stop_source turn_stop_;
  bool is_saved_ = false;
  bool json_ = false;
  bool show_kept_ = false;
};

}  // namespace

void add_chat(CLI::App& program) {
  add_command<Chat>(program, "chat", "Talk with a model whose history is compressed, a turn for each line");
}

}  // namespace kvpress::cli
