#include "sweep/dense_texts.hpp"

#include <random>

#include "core/hash.hpp"
#include "text/unicode.hpp"

namespace kvpress::detail {
namespace {

constexpr int64_t questions_about_a_text = 8;

constexpr std::array names{"Amara", "Boris", "Chiara", "Dmitri", "Elif",  "Farid",  "Greta", "Hiro",    "Ines",
                           "Jonas", "Kaveh", "Lucia",  "Mateo",  "Nadia", "Oskar",  "Priya", "Quentin", "Rosa",
                           "Sven",  "Tamar", "Umar",   "Vera",   "Wanda", "Ximena", "Yusuf", "Zofia"};
constexpr std::array things{"kettle", "lantern", "saddle",   "anchor",  "blanket", "compass", "drill",
                            "easel",  "funnel",  "goggles",  "hammock", "inkwell", "jigsaw",  "kayak",
                            "ladder", "magnet",  "nozzle",   "oar",     "pulley",  "quilt",   "rake",
                            "sieve",  "tripod",  "umbrella", "valve",   "wrench"};
constexpr std::array services{"cache",   "queue",  "proxy",  "ledger", "mailer", "search", "upload", "billing",
                              "session", "report", "backup", "router", "sensor", "import", "export", "audit"};
constexpr std::array quantities{"TIMEOUT_MS", "MAX_BYTES", "PORT",  "RETRY_LIMIT", "POOL_SIZE", "SEED",
                                "QUOTA",      "BATCH",     "TTL_S", "FLOOR",       "CEILING",   "SHARDS"};

struct Line {
  std::string cue;  ///< What stands before the value, and begins the answer
  std::string value;
  std::string rest;
  std::string question;
  std::string stamp = {};  ///< Before the cue

  std::string text() const { return stamp + cue + value + rest + "\n"; }
};

/// Draws by hand, because the standard distributions differ between platforms.
class LineWriter {
 public:
  explicit LineWriter(uint64_t seed) : random_(seed) {}

  size_t below(size_t bound) { return random_() % bound; }

  Line order() {
    const auto [name, thing] = new_pair(names, things);
    return {fmt::format(R"({{"customer": "{}", "item": "{}", "order_id": ")", name, thing), "ord_" + code(8),
            fmt::format(R"(", "price": {:.2f}}})", static_cast<double>(500 + below(89'500)) / 100),
            fmt::format("What is the order_id of {}'s {}?", name, thing)};
  }

  Line setting() {
    auto [service, quantity] = new_pair(services, quantities);
    for (char& letter : service) letter = static_cast<char>(letter - 'a' + 'A');
    return {fmt::format("{}_{} = ", service, quantity), std::to_string(1000 + below(99'000)), "",
            fmt::format("What is the value of {}_{}?", service, quantity)};
  }

  Line event() {
    const size_t second = pairs_drawn_;
    const auto [name, service] = new_pair(names, services);
    return {fmt::format("user={} service={} trace=", name, service), code(10), fmt::format(" took={}ms", below(900)),
            fmt::format("Which trace belongs to {}'s call of {}?", name, service),
            fmt::format("12:{:02}:{:02} {} ", second / 60 % 60, second % 60, below(2) == 0 ? "INFO" : "WARN")};
  }

  Line contact() {
    auto [name, surname] = new_pair(names, things);
    surname[0] = static_cast<char>(surname[0] - 'a' + 'A');
    return {fmt::format("{} {},", name, surname), std::to_string(2'000'000 + below(8'000'000)).insert(3, "-"),
            fmt::format(",{}", services[below(services.size())]),
            fmt::format("What is the phone number of {} {}?", name, surname)};
  }

 private:
  std::string code(size_t digits) { return fmt::format("{:016x}", random_()).substr(0, digits); }

  /// No two are the same: when all have come, the second word gets a number.
  std::pair<std::string, std::string> new_pair(std::span<const char* const> first,
                                               std::span<const char* const> second) {
    const size_t count = first.size() * second.size();
    while (order_.size() < count) order_.push_back(order_.size());
    const size_t round = pairs_drawn_ / count;
    const size_t place = pairs_drawn_++ % count;
    std::swap(order_[place], order_[place + below(count - place)]);
    return {first[order_[place] % first.size()],
            second[order_[place] / first.size()] + (round == 0 ? "" : std::to_string(round + 1))};
  }

  std::mt19937_64 random_;
  std::vector<size_t> order_;
  size_t pairs_drawn_ = 0;
};

struct Kind {
  const char* heading;
  Line (LineWriter::*line)();
};

constexpr std::array<Kind, 4> kinds{{{"", &LineWriter::order},
                                     {"# settings.py\n", &LineWriter::setting},
                                     {"", &LineWriter::event},
                                     {"name,phone,team\n", &LineWriter::contact}}};

std::vector<Sample> samples_of_text(const Pipeline& pipeline, const TaskOptions& options, int64_t number) {
  LineWriter writer(mix(digest(options.seed, "dense"), number));
  const Kind& kind = kinds[number % std::ssize(kinds)];
  std::string text = kind.heading;
  std::vector<Line> lines;
  for (int64_t room = options.context_tokens - std::ssize(pipeline.context_tokens(text));;) {
    Line line = (writer.*kind.line)();
    room -= std::ssize(pipeline.tokenizer().encode(line.text()));
    if (room < 0 && !lines.empty()) break;
    text += line.text();
    lines.push_back(std::move(line));
  }
  const auto context = std::make_shared<const std::string>(trim_right(text));
  std::vector<Sample> samples;
  for (size_t i = 0; i < questions_about_a_text; ++i) {
    const size_t place = i % lines.size();
    std::swap(lines[place], lines[place + writer.below(lines.size() - place)]);
    const Line& asked = lines[place];
    samples.push_back({.place = fmt::format("dense sample {}", number * questions_about_a_text + i + 1),
                       .task = "dense",
                       .context = context,
                       .question = fmt::format("\n\n{} Copy it from the text above.", asked.question),
                       .answer_prefix = std::string(trim_right(asked.cue)),
                       .answers = {asked.value},
                       .max_new_tokens = 14});
  }
  return samples;
}

}  // namespace

std::vector<Sample> dense_samples(const Pipeline& pipeline, const TaskOptions& options) {
  std::vector<Sample> samples;
  std::vector<Sample> of_text;
  for (int64_t index = options.first; index < options.count; ++index) {
    const int64_t place = index % questions_about_a_text;
    if (of_text.empty() || place == 0) of_text = samples_of_text(pipeline, options, index / questions_about_a_text);
    samples.push_back(of_text[place]);
  }
  return samples;
}

}  // namespace kvpress::detail
