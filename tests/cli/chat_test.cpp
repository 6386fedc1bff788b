#include <sstream>

#include "support/models.hpp"
#include "support/program.hpp"

using namespace kvpress;
using namespace kvpress::test;

namespace {

/// Two documents in a folder, and the commands that read them.
struct Desk {
  TemporaryFolder folder;
  std::string first = folder / "first.txt";
  std::string second = folder / "second.txt";
  std::string cache = folder / "cache.safetensors";
  Words model{"--model", tiny_model("qwen3"), "--dtype", "float32", "--max-new-tokens", "6", "--json"};

  Desk() {
    const std::string handbook = read_bytes(source_dir() / "examples/data/handbook.txt");
    write_bytes(first, handbook.substr(0, 1200));
    write_bytes(second, handbook.substr(3000, 900));
  }

  json generate(const Words& flags) const {
    return json::parse(output_of(Words{"generate", "--question", " Why?", "--show-kept"} + model + flags));
  }

  std::vector<json> chat(const Words& flags, const std::string& lines) const {
    std::istringstream output(output_of(Words{"chat"} + model + flags, lines));
    std::vector<json> turns;
    for (std::string line; std::getline(output, line);) turns.push_back(json::parse(line)["logprobs"]);
    return turns;
  }
};

}  // namespace

TEST_CASE("generate adds a document to a saved cache as if both had been given at once") {
  const Desk desk;
  const Words press{"--press", "kvzip", "--compression-ratio", "0.5", "--system", "Be kind."};
  const json both = desk.generate(press + Words{"--context", desk.first, "--context", desk.second});
  desk.generate(press + Words{"--context", desk.first, "--save-cache", desk.cache});
  const json added = desk.generate({"--load-cache", desk.cache, "--context", desk.second, "--save-cache", desk.cache});
  CHECK(added["cache"]["kept"] == both["cache"]["kept"]);
  CHECK(added["answers"][0]["logprobs"] == both["answers"][0]["logprobs"]);
  CHECK(added["answers"][0]["cache"]["shared_bytes"] == added["cache"]["bytes"]);

  const json guarded =
      desk.generate({"--press", "knorm", "--budget", "5", "--protected-context", desk.first, "--context", desk.second});
  const json plain = desk.generate({"--context", desk.first});
  CHECK(guarded["cache"]["entries"] == plain["cache"]["entries"].get<int>() + 5 * 6);
}

TEST_CASE("generate takes stop strings and a cache limit") {
  const Desk desk;
  const std::string text = desk.generate({})["answers"][0]["text"];
  const size_t letter = text.find_last_of("abcdefghijklmnopqrstuvwxyz");
  const json stopped = desk.generate({"--stop", "never", "--stop", text.substr(letter, 1)})["answers"][0];
  CHECK(stopped["text"] == text.substr(0, text.find(text[letter])));
  CHECK(stopped["finish_reason"] == "stop");

  const Words limit{"--press", "snapkv", "--cache-limit", "0.75 MiB"};
  const json limited = desk.generate(limit + Words{"--context", desk.first, "--save-cache", desk.cache});
  CHECK(desk.generate(limit + Words{"--load-cache", desk.cache})["answers"][0]["logprobs"] ==
        limited["answers"][0]["logprobs"]);
  CHECK(limited["cache"]["uncompressed_bytes"] > 786432);
  CHECK(limited["answers"][0]["cache"]["peak_bytes"] <= 786432);
  const Words generate = Words{"generate", "--context", desk.first} + desk.model;
  check_refused(generate + Words{"--cache-limit", "500kB"}, "limit of 500000");
  for (const char* const size : {"0", "512M", "nan", "1,5GB"})
    check_refused(generate + Words{"--cache-limit", size}, "such as 512MiB");
}

TEST_CASE("chat takes a turn from each line however it is saved, and resumes where it left") {
  const Desk desk;
  const Words opening{"--system", "Be kind.",  "--context",           desk.first,
                      "--press",  "compactor", "--compression-ratio", "0.5"};
  const std::vector<json> turns = desk.chat(opening, "Why?\nHow?\nWho?\n");
  REQUIRE(turns.size() == 3);
  CHECK(desk.chat(opening + Words{"--save-cache", desk.cache}, "\xEF\xBB\xBFWhy?\r\n\r\nHow?") ==
        std::vector(turns.begin(), turns.end() - 1));
  const std::vector<json> accented = desk.chat({}, "Café?\nNo.");
  CHECK(desk.chat({}, "Café?\rNo.\r") == accented);
  CHECK(desk.chat({"--encoding", "latin1"}, "Caf\xE9?\nNo.") == accented);
  CHECK(desk.chat({}, std::string("\xFF\xFE"
                                  "C\0a\0f\0\xE9\0?\0\r\0\n\0N\0o\0.\0",
                                  22)) == accented);

  const Outcome failed = run_program(Words{"chat", "--load-cache", desk.cache, "--save-cache", desk.cache} + desk.model,
                                     "Who?\n" + std::string(20'000, '7'));
  CHECK(failed.status == 2);
  CHECK_THAT(failed.err, Catch::Matchers::ContainsSubstring("line 2 of standard input"));
  CHECK(json::parse(failed.out)["logprobs"] == turns[2]);
  CHECK(Conversation::load(tiny(), desk.cache).messages().size() == 6);

  check_refused(Words{"chat", "--press", "kvzip", "--budget", "9"} + desk.model, "give it a compression ratio");
  check_refused(Words{"chat", "--system", "Be kind.", "--model", tiny_model("llama")}, "the template refuses");
  check_refused(Words{"generate", "--load-cache", desk.cache, "--context", desk.second, "--budget", "9"} + desk.model,
                "keeps its press");
  check_refused(Words{"chat", "--context", "-"} + desk.model, "must be a file");
}

TEST_CASE("a signal ends chat's reply, keeps its text, and saves") {
  const Desk desk;
  // The prelude runs in the process that becomes the program. Its first output shows that the reply has begun.
  // A terminal that closes sends more than one hang-up.
  const std::string signals = GENERATE("kill -TERM $$", "for i in 1 2 3; do kill -HUP $$; sleep 0.002; done");
  const std::string signal_when_it_talks = "(while [ ! -s \"$0/out\" ]; do sleep 0.01; done; " + signals + ") &";
  const Outcome outcome =
      run_program({"chat", "--model", real_model_folder(), "--max-new-tokens", "4000", "--save-cache", desk.cache},
                  "Write a very long story.\nAnother.\n", signal_when_it_talks);
  CHECK(outcome.status == 0);
  const Conversation saved = Conversation::load(Pipeline::load(real_model_folder()), desk.cache);
  REQUIRE(saved.messages().size() == 2);
  CHECK(saved.messages()[1].content + "\n" == outcome.out);
}

TEST_CASE("chat saves when the reader of its output leaves") {
  const Desk desk;
  const std::string closed_pipe = R"(mkfifo "$0/pipe"; true <"$0/pipe" & exec >"$0/pipe"; wait)";
  Words arguments = Words{"chat", "--save-cache", desk.cache} + desk.model;
  if (GENERATE(false, true)) arguments.pop_back();  // Without --json, it leaves in the middle of the reply.
  const Outcome outcome = run_program(arguments, "Why?\nHow?\n", closed_pipe);
  CHECK(outcome.status == 1);
  CHECK(Conversation::load(tiny(), desk.cache).messages().size() == 2);
}

TEST_CASE("every turn that chat has answered is saved, even if it is then killed") {
  const Desk desk;
  // It waits for a third turn that never comes.
  const std::string two_turns =
      R"sh(mkfifo "$0/turns"; (printf 'Why?\nHow?\n'; until [ $(wc -l <"$0/out") = 2 ]; do sleep 0.01; done; )sh"
      R"sh(kill -KILL $$) >"$0/turns" & exec <"$0/turns")sh";
  const Outcome outcome = run_program(Words{"chat", "--save-cache", desk.cache} + desk.model, "", two_turns);
  CHECK(outcome.status == -1);
  CHECK(Conversation::load(tiny(), desk.cache).messages().size() == 4);
}

TEST_CASE("an empty document gets a warning that names it") {
  const Desk desk;
  write_bytes(desk.second, GENERATE("", "\xEF\xBB\xBF\r\n"));
  const Outcome outcome =
      run_program(Words{"generate", "--context", desk.first, "--context", desk.second} + desk.model);
  CHECK_THAT(outcome.err, Catch::Matchers::ContainsSubstring("second.txt is empty"));
}
