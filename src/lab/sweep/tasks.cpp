#include "sweep/tasks.hpp"

#include <fmt/ranges.h>

#include <random>

#include "core/fail.hpp"
#include "core/hash.hpp"
#include "core/suggest.hpp"
#include "press/spec.hpp"
#include "sweep/dense_texts.hpp"
#include "text/regex.hpp"
#include "text/unicode.hpp"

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
  /// Gives the distractor of that number. Empty for a task whose filler is of its facts' kind already.
  std::function<std::string(size_t)> distractor;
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
    const auto fact = [value_count](std::string_view key, std::string_view value) {
      return fmt::format("{} secret number for {} is {}.", value_count > 1 ? "One" : "The", key, value);
    };
    draft.distractor = [=, this](size_t i) { return fact(spare_key(i / value_count), new_number()); };
    const size_t asked = below(key_count);
    for (size_t i = 0; i < key_count * value_count; ++i) {
      const std::string value = number();
      draft.facts.push_back(fact(keys_[i % key_count], value));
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
    draft.distractor = [this](size_t i) {
      return fmt::format("VAR {} = {}.", spare_key(i), i % hops == 0 ? new_number() : "VAR " + spare_key(i - 1));
    };
    const std::string value = number();
    for (size_t hop = 0; hop < hops; ++hop) {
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
  static constexpr size_t hops = 4;
  static constexpr size_t keys_in_facts = 4;  ///< At most

  std::string number() { return numbers_.emplace_back(std::to_string(100'000 + below(900'000))); }

  /// One that no fact has.
  std::string new_number() {
    std::string drawn = number();
    while (std::ranges::count(numbers_, drawn) > 1) drawn = number();
    return drawn;
  }

  /// Another one for each `index`, and none that a fact has. When the words run out, two make a key.
  std::string spare_key(size_t index) const {
    const auto spare = std::span(keys_).subspan(keys_in_facts);
    const size_t round = index / spare.size();
    const std::string_view word = spare[index % spare.size()];
    return round == 0 ? std::string(word) : fmt::format("{}-{}", word, spare[(index + round) % spare.size()]);
  }

  std::string sentence() {
    const auto pick = [this](const auto& list) { return list[below(list.size())]; };
    return fmt::format("{}.", fmt::join(std::array{pick(subjects), pick(actions), pick(places), pick(times)}, " "));
  }

  std::mt19937_64 random_;
  std::vector<std::string_view> keys_;
  std::vector<std::string> numbers_;
};

TaskText make_draft(const std::string& task, Writer& writer) {
  if (task == "needle") return writer.needles(1, 1);
  if (task == "multi_key") return writer.needles(4, 1);
  if (task == "multi_value") return writer.needles(1, 4);
  return task == "variable_tracking" ? writer.variable_tracking() : writer.frequent_words();
}

/// Sentences from `first` on, and round from the start. It throws rather than repeat one, as repeats compress too well.
std::function<std::string()> haystack_filler(const TaskOptions& options, size_t first) {
  return [&options, first, taken = size_t{0}]() mutable {
    if (taken == options.haystack.size()) {
      fail("the haystack is too short for {} tokens of context; give a longer one, or lower --context-tokens",
           options.context_tokens);
    }
    return options.haystack[(first + taken++) % options.haystack.size()];
  };
}

/// Takes lines from `next` while their tokens fit in `room`, which it lowers.
std::vector<std::string> lines_within(const Tokenizer& tokenizer, int64_t& room, int64_t most_lines,
                                      const std::function<std::string(size_t)>& next) {
  std::vector<std::string> lines;
  while (std::ssize(lines) < most_lines) {
    std::string line = next(lines.size());
    const int64_t tokens = std::ssize(tokenizer.encode(" " + line));
    if (tokens > room) break;
    room -= tokens;
    lines.push_back(std::move(line));
  }
  return lines;
}

/// Puts `facts` among `lines` in their order, at `depths` in rising order.
void hide_among(std::vector<std::string>& lines, std::span<const std::string> facts, std::vector<size_t> depths) {
  std::ranges::sort(depths);
  for (size_t i = 0; i < depths.size(); ++i)
    lines.insert(lines.begin() + static_cast<int64_t>(depths[i] + i), facts[i]);
}

std::string as_prose(std::string text, std::span<const std::string> lines) {
  for (const std::string& line : lines) text += text.ends_with('\n') ? line : " " + line;
  return std::string(trim_right(text));
}

/// Folders resume by their samples' digest, so without distractors and a haystack the order of the draws must stay.
Sample generate_sample(const Pipeline& pipeline, const std::string& task, const TaskOptions& options, int64_t index) {
  Writer writer(mix(digest(options.seed, task), index));
  TaskText draft = make_draft(task, writer);
  const bool hides_facts = static_cast<bool>(draft.distractor);
  if (hides_facts && !options.haystack.empty())
    draft.filler = haystack_filler(options, writer.below(options.haystack.size()));

  const int64_t room =
      options.context_tokens - std::ssize(pipeline.context_tokens(as_prose(draft.opening, draft.facts)));
  int64_t spare = room / 2;
  const std::vector<std::string> distractors =
      lines_within(pipeline.tokenizer(), spare, hides_facts ? options.distractors : 0, draft.distractor);
  spare += room - room / 2;
  std::vector<std::string> lines =
      lines_within(pipeline.tokenizer(), spare, options.context_tokens, [&](size_t) { return draft.filler(); });

  const auto random_depths = [&](size_t count) {
    std::vector<size_t> depths(count);
    for (size_t& depth : depths) depth = writer.below(lines.size() + 1);
    return depths;
  };
  hide_among(lines, distractors, random_depths(distractors.size()));
  // A lone fact moves evenly from the start to the end over the new samples.
  const size_t even_depth =
      (lines.size() + 1) * (2 * (index - options.first) + 1) / (2 * (options.count - options.first));
  hide_among(lines, draft.facts, draft.facts.size() == 1 ? std::vector{even_depth} : random_depths(draft.facts.size()));

  draft.sample.place = fmt::format("{} sample {}", task, index + 1);
  draft.sample.task = task;
  draft.sample.context = std::make_shared<std::string>(as_prose(draft.opening, lines));
  return std::move(draft.sample);
}

}  // namespace

std::string task_name(std::string_view typed) {
  const std::vector<std::string> names{"needle",         "multi_key", "multi_value", "variable_tracking",
                                       "frequent_words", "dense",     "perplexity"};
  const auto found = std::ranges::find(names, fold_name(typed), fold_name);
  if (found == names.end())
    fail("unknown task {:?}{} There are {}", typed, suggest(typed, names), fmt::join(names, ", "));
  return *found;
}

std::vector<Sample> generate_samples(const Pipeline& pipeline, const std::string& task, const TaskOptions& options) {
  if (options.context_tokens > pipeline.model().info()->max_positions) {
    fail("{} tokens of context are beyond the model's maximum length of {}", options.context_tokens,
         pipeline.model().info()->max_positions);
  }
  if (task == "dense") return dense_samples(pipeline, options);
  std::vector<Sample> samples;
  samples.reserve(options.count);
  for (int64_t index = options.first; index < options.count; ++index)
    samples.push_back(generate_sample(pipeline, task, options, index));
  return samples;
}

std::vector<std::string> split_sentences(std::string_view text) {
  // Up to the end of a sentence or a paragraph; in a long run without one, up to a space, or anywhere.
  static const Regex sentence(
      R"((?:[\s\S]{1,400}?(?:[.!?]["'”’)]?(?=\s)|[。！？]|(?=\n\s{0,8}\n)|\z)|[\s\S]{1,200}(?=\s)|[\s\S]{1,100})\s*+)");
  std::vector<std::string> sentences;
  sentence.split(replace_all(replace_all(trim(text), "\r\n", "\n"), "\r", "\n"), [&](std::string_view piece, bool) {
    const std::string_view words = trim_right(piece);
    const auto breaks = std::ranges::count(piece.substr(words.size()), '\n');
    sentences.push_back(std::string(words).append(std::min<size_t>(breaks, 2), '\n'));
  });
  if (!sentences.empty()) sentences.back() += "\n\n";
  return sentences;
}

}  // namespace kvpress::detail
