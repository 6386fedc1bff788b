// What a press costs a chat, beside the same text as one document, on LoCoMo's conversations
// (https://arxiv.org/abs/2402.17753). KL is over the uncompressed model's answers to their questions.
// usage: chats_bench MODEL PRESS TURNS CACHE_LIMIT_MIB CONVERSATION.json...     a limit of 0 is none
#include <ATen/ATen.h>
#include <fmt/format.h>

#include <fstream>
#include <kvpress/kvpress.hpp>
#include <nlohmann/json.hpp>
#include <set>

namespace {

using namespace kvpress;
using nlohmann::json;

constexpr size_t most_questions = 10;
constexpr int64_t answer_tokens = 16;

struct Talk {
  std::vector<Message> turns;
  std::vector<std::string> questions;  ///< That those turns answer
};

Talk read_talk(const std::filesystem::path& file, size_t most_turns) {
  const json all = json::parse(std::ifstream(file));
  Talk talk;
  std::set<json> ids;
  for (int session = 1; all.contains(fmt::format("session_{}", session)); ++session) {
    for (const json& turn : all.at(fmt::format("session_{}", session))) {
      if (talk.turns.size() == most_turns) break;
      talk.turns.push_back(
          {talk.turns.size() % 2 == 0 ? "user" : "assistant",
           fmt::format("{}: {}", turn.at("speaker").get<std::string>(), turn.at("text").get<std::string>())});
      ids.insert(turn.at("dia_id"));
    }
  }
  std::vector<std::string> answerable;
  for (const json& item : all.at("qa")) {
    const json& evidence = item.at("evidence");
    const auto is_shown = [&](const json& id) { return ids.contains(id); };
    if (item.contains("answer") && !evidence.empty() && std::all_of(evidence.begin(), evidence.end(), is_shown))
      answerable.push_back("Answer from the conversation above in a few words. " +
                           item.at("question").get<std::string>());
  }
  const size_t count = std::min(most_questions, answerable.size());
  for (size_t i = 0; i < count; ++i) talk.questions.push_back(answerable[i * answerable.size() / count]);
  return talk;
}

std::string as_document(const Talk& talk) {
  std::string text;
  for (const Message& turn : talk.turns) text += turn.content + "\n";
  return text + "\n";
}

/// Sums over conversations.
struct Costs {
  double tokens = 0;
  double shrink = 0;
  double press_seconds = 0;
  double kl = 0;
  int64_t peak_bytes = 0;
};

struct Prediction {
  std::vector<TokenId> tokens;
  at::Tensor logprobs;  ///< [tokens, vocab]
};

/// Feeds a conversation once, and then answers from forks of it.
class Reader {
 public:
  Reader(const Pipeline& pipeline, const Talk& talk, bool is_chat, const AnyPress& press, int64_t limit)
      : pipeline_(pipeline), talk_(talk), is_chat_(is_chat), context_{Session(pipeline.model().info())} {
    const CompressOptions options{.session = {.cache_limit = limit}};
    if (!is_chat) {
      context_ = pipeline.compress(as_document(talk), press, options);
      return;
    }
    GenerationRequest history = chat_request(talk.questions.at(0));
    history.session = Session(pipeline.model().info(), press, options.session);
    history.session.expect_chat();
    history.context.pop_back();
    history.options.max_new_tokens = 0;
    context_.session = generate(pipeline.model(), std::move(history)).session;
  }

  const Session& session() const { return context_.session; }

  Prediction answer(const std::string& question, std::vector<TokenId> forced = {}) const {
    GenerationRequest request =
        is_chat_ ? chat_request(question) : pipeline_.request(context_.fork(), question, answer_options());
    if (is_chat_) {
      const std::vector<TokenId> asked = std::exchange(request.context, {}).back().tokens;
      request.question.insert(request.question.begin(), asked.begin(), asked.end());
      request.session = session().fork();
    }
    if (!forced.empty()) request.options = {.max_new_tokens = std::ssize(forced), .ignore_stop_tokens = true};
    request.forced = std::move(forced);
    std::vector<at::Tensor> rows;
    request.on_token = [&](TokenId /*token*/, const at::Tensor& logprobs) { rows.push_back(logprobs); };
    const Generation reply = generate(pipeline_.model(), std::move(request));
    return {reply.tokens, at::stack(rows)};
  }

 private:
  static AnswerOptions answer_options() { return {{.max_new_tokens = answer_tokens}, "Answer:"}; }

  /// Without a press, so `question` is its last span.
  GenerationRequest chat_request(const std::string& question) const {
    std::vector<Message> messages = talk_.turns;
    messages.push_back({"user", question});
    return pipeline_.chat_request(std::move(messages), {}, {}, answer_options());
  }

  const Pipeline& pipeline_;
  const Talk& talk_;
  bool is_chat_;
  Context context_;
};

void add_costs(const Reader& whole, const Reader& pressed, const Talk& talk, Costs& costs) {
  const CacheStats stats = pressed.session().stats();
  costs.tokens += static_cast<double>(stats.tokens);
  costs.shrink += static_cast<double>(stats.uncompressed_bytes) / static_cast<double>(stats.bytes);
  costs.press_seconds += pressed.session().compress_seconds();
  costs.peak_bytes = std::max(costs.peak_bytes, stats.peak_bytes);
  for (const std::string& question : talk.questions) {
    const auto [tokens, reference] = whole.answer(question);
    const at::Tensor terms = reference.exp() * (reference - pressed.answer(question, tokens).logprobs);
    costs.kl += terms.sum(1).mean().item<double>() / static_cast<double>(talk.questions.size());
  }
}

}  // namespace

int main(int argc, char** argv) try {
  const std::vector<std::string> words(argv + 1, argv + argc);
  if (words.size() < 5) throw InputError("usage: chats_bench MODEL PRESS TURNS CACHE_LIMIT_MIB CONVERSATION.json...");
  const Pipeline pipeline = Pipeline::load(words[0]);
  const AnyPress press = make_press(words[1]);
  const int64_t limit = std::stoll(words[3]) << 20;
  const std::span<const std::string> files = std::span(words).subspan(4);
  const auto count = static_cast<double>(files.size());
  fmt::print("as        tokens  times smaller  peak MiB  press s      KL\n");
  for (const bool is_chat : {true, false}) {
    if (!is_chat && limit > 0) break;  // Only a chat fits any limit.
    Costs costs;
    for (const std::string& file : files) {
      const Talk talk = read_talk(file, std::stoul(words[2]));
      add_costs({pipeline, talk, is_chat, {}, 0}, {pipeline, talk, is_chat, press, limit}, talk, costs);
    }
    fmt::print("{:8}  {:6.0f}  {:13.1f}  {:8}  {:7.1f}  {:.4f}\n", is_chat ? "chat" : "document", costs.tokens / count,
               costs.shrink / count, costs.peak_bytes >> 20, costs.press_seconds / count, costs.kl / count);
  }
} catch (const std::exception& error) {
  fmt::print(stderr, "{}\n", error.what());
  return 2;
}
