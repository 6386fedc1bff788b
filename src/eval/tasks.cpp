#include <fmt/ranges.h>

#include <random>

#include "core/fail.hpp"
#include "core/hash.hpp"
#include "core/suggest.hpp"
#include "eval/samples.hpp"
#include "press/spec.hpp"

namespace kvpress::detail {
namespace {

constexpr std::array subjects{"The baker",      "A sailor",     "The old teacher", "My neighbour",
                              "A young doctor", "The gardener", "Her brother",     "A tired pilot",
                              "The painter",    "Our driver",   "A quiet child",   "The farmer"};
constexpr std::array actions{"walked to",      "looked at",    "wrote about", "waited near", "thought about",
                             "came back from", "talked about", "ran past",    "stayed by",   "asked about"};
constexpr std::array places{"the river",   "the market", "the station", "the bridge", "the library", "the forest",
                            "the harbour", "the school", "the hill",    "the square", "the mill",    "the field"};
constexpr std::array times{"in the morning", "after lunch", "before the rain", "at sunset",
                           "last winter",    "once again",  "without a word",  "for a while"};
constexpr std::array keys{"falcon",  "lantern", "walnut", "glacier", "violin", "compass", "meadow", "copper",
                          "thunder", "orchid",  "saddle", "marble",  "pepper", "island",  "candle", "rocket",
                          "velvet",  "anchor",  "tiger",  "mirror",  "barrel", "cherry",  "dragon", "feather",
                          "helmet",  "jungle",  "kettle", "lemon",   "magnet", "napkin",  "oyster", "pillow"};

/// The facts of a sample, which go among its filler in this order.
struct TaskText {
  Sample sample;
  std::string opening;
  std::vector<std::string> facts;
  std::function<std::string()> filler;
};

/// Draws by hand, because the standard distributions differ between platforms.
class Writer {
 public:
  explicit Writer(uint64_t seed) : random_(seed), keys_(keys.begin(), keys.end()) {
    for (size_t i = 0; i < keys_.size(); ++i) std::swap(keys_[i], keys_[i + below(keys_.size() - i)]);
  }

  size_t below(size_t bound) { return random_() % bound; }

  TaskText needles(size_t key_count, size_t value_count) {
    TaskText draft{.opening = "Secret numbers are hidden in the following text. Remember them.\n",
                   .filler = [this] { return sentence(); }};
    const size_t asked = below(key_count);
    for (size_t i = 0; i < key_count * value_count; ++i) {
      const std::string value = number();
      draft.facts.push_back(
          fmt::format("{} secret number for {} is {}.", value_count > 1 ? "One" : "The", keys_[i % key_count], value));
      if (i % key_count == asked) draft.sample.answers.push_back(value);
    }
    const std::string what = fmt::format("secret number{} for {}", value_count > 1 ? "s" : "", keys_[asked]);
    draft.sample.question = fmt::format("\nWhat {} the {}?", value_count > 1 ? "are all" : "is", what);
    draft.sample.answer_prefix = fmt::format("The {} {}", what, value_count > 1 ? "are" : "is");
    draft.sample.max_new_tokens = 12 * static_cast<int64_t>(value_count);
    return draft;
  }

  TaskText variable_tracking() {
    TaskText draft{.opening = "Variables are assigned in the following text. Keep track of them.\n",
                   .filler = [this] { return sentence(); }};
    const std::string value = number();
    for (size_t hop = 0; hop < 4; ++hop) {
      draft.facts.push_back(
          fmt::format("VAR {} = {}.", keys_[hop], hop == 0 ? value : fmt::format("VAR {}", keys_[hop - 1])));
      draft.sample.answers.emplace_back(keys_[hop]);
    }
    draft.sample.question = fmt::format("\nWhich variables have the value {}?", value);
    draft.sample.answer_prefix = fmt::format("The four variables that have the value {} are", value);
    draft.sample.max_new_tokens = 32;
    return draft;
  }

  /// In each round of 16 words, three come 5, 4 and 3 times, and four others once.
  TaskText frequent_words() {
    const auto round = [this] {
      std::vector<std::string_view> words;
      for (size_t rank = 0; rank < 3; ++rank) words.insert(words.end(), 5 - rank, keys_[rank]);
      const size_t start = below(keys_.size());
      for (size_t i = 0; i < 4; ++i) words.push_back(keys_[3 + (start + i) % (keys_.size() - 3)]);
      for (size_t i = 0; i < words.size(); ++i) std::swap(words[i], words[i + below(words.size() - i)]);
      return fmt::to_string(fmt::join(words, " "));
    };
    TaskText draft{
        .opening = "Count how often each word comes in the following list.\n", .facts = {round()}, .filler = round};
    draft.sample.answers.assign(keys_.begin(), keys_.begin() + 3);
    draft.sample.question = "\nWhat are the three most frequent words in the list?";
    draft.sample.answer_prefix = "The three most frequent words are";
    draft.sample.max_new_tokens = 16;
    return draft;
  }

 private:
  std::string number() { return std::to_string(100'000 + below(900'000)); }

  std::string sentence() {
    const auto pick = [this](const auto& list) { return list[below(list.size())]; };
    return fmt::format("{}.", fmt::join(std::array{pick(subjects), pick(actions), pick(places), pick(times)}, " "));
  }

  std::mt19937_64 random_;
  std::vector<std::string_view> keys_;
};

TaskText make_draft(const std::string& task, Writer& writer) {
  if (task == "needle") return writer.needles(1, 1);
  if (task == "multi_key") return writer.needles(4, 1);
  if (task == "multi_value") return writer.needles(1, 4);
  return task == "variable_tracking" ? writer.variable_tracking() : writer.frequent_words();
}

}  // namespace

std::string task_name(std::string_view typed) {
  const std::vector<std::string> names{"needle",         "multi_key", "multi_value", "variable_tracking",
                                       "frequent_words", "perplexity"};
  const auto found = std::ranges::find(names, fold_name(typed), fold_name);
  if (found == names.end())
    fail("unknown task {:?}{} There are {}", typed, suggest(typed, names), fmt::join(names, ", "));
  return *found;
}

std::vector<Sample> generate_samples(const Pipeline& pipeline, const std::string& task, int64_t context_tokens,
                                     int64_t count, uint64_t seed) {
  if (context_tokens > pipeline.model().info()->max_positions) {
    fail("{} tokens of context are beyond the model's maximum length of {}", context_tokens,
         pipeline.model().info()->max_positions);
  }
  std::vector<Sample> samples;
  for (int64_t index = 0; index < count; ++index) {
    Writer writer(mix(digest(seed, task), index));
    TaskText draft = make_draft(task, writer);
    std::vector<std::string> lines;
    int64_t tokens = std::ssize(pipeline.context_tokens(draft.opening + fmt::to_string(fmt::join(draft.facts, " "))));
    for (std::string line = draft.filler();
         (tokens += std::ssize(pipeline.tokenizer().encode(" " + line))) <= context_tokens; line = draft.filler()) {
      lines.push_back(line);
    }
    // A lone fact moves evenly from the start to the end over the samples.
    std::vector<size_t> depths(draft.facts.size());
    for (size_t& depth : depths)
      depth = depths.size() == 1 ? (lines.size() + 1) * (2 * index + 1) / (2 * count) : writer.below(lines.size() + 1);
    std::ranges::sort(depths);
    for (size_t i = 0; i < depths.size(); ++i)
      lines.insert(lines.begin() + static_cast<int64_t>(depths[i] + i), draft.facts[i]);

    draft.sample.place = fmt::format("{} sample {}", task, index + 1);
    draft.sample.task = task;
    draft.sample.context = draft.opening + fmt::to_string(fmt::join(lines, " "));
    samples.push_back(std::move(draft.sample));
  }
  return samples;
}

}  // namespace kvpress::detail
