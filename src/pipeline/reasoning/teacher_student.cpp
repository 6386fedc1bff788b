#include <kvpress/pipeline/teacher_student.hpp>

#include "core/fail.hpp"
#include "core/hash.hpp"
#include "core/json.hpp"
#include "press/spec.hpp"
#include "text/unicode.hpp"

namespace kvpress {
namespace {

using detail::fail;
using detail::OrderedJson;
using detail::trim;

constexpr std::string_view think_open = "<think>";
constexpr std::string_view think_close = "</think>";

bool has_think_tags(const Pipeline& pipeline) {
  return pipeline.tokenizer().find(think_close) ||
         pipeline.chat().frame("").after_question.find(think_open) != std::string::npos;
}

/// Without its tags, and without whatever follows them.
std::string bare_trace(std::string_view text) {
  text = trim(text.substr(0, text.find(think_close)));
  return std::string(trim(text.substr(text.starts_with(think_open) ? think_open.size() : 0)));
}

/// What comes before and after the closing tag; no second part if there is none.
std::pair<std::string, std::optional<std::string>> split_reply(const Tokenizer& tokenizer,
                                                               std::span<const TokenId> tokens) {
  // As a special token, the tag would decode to nothing.
  const auto tag = std::ranges::find(tokens, tokenizer.find(think_close).value_or(-1));
  if (tag != tokens.end()) return {tokenizer.decode({tokens.begin(), tag}), tokenizer.decode({tag + 1, tokens.end()})};
  const std::string text = tokenizer.decode(tokens);
  const size_t end = text.find(think_close);
  if (end == std::string::npos) return {text, std::nullopt};
  return {text.substr(0, end), text.substr(end + think_close.size())};
}

void check_length(const Model& model, const Row& row, size_t tokens) {
  if (static_cast<int64_t>(tokens) > model.info()->max_positions) {
    fail("{}: the row has {} tokens, but the model's maximum length is {}", row.place, tokens,
         model.info()->max_positions);
  }
}

void run_rows(const Model& model, size_t count, int64_t batch_size,
              const std::function<GenerationRequest(size_t)>& start,
              const std::function<void(int64_t, Generation)>& done) {
  size_t next = 0;
  generate_batch(model, batch_size, [&] { return next < count ? std::optional(start(next++)) : std::nullopt; }, done);
}

/// A student's input: it prefills the prompt and the trace, and then feeds the closing.
struct StudentInput {
  std::vector<TokenId> context;
  int64_t prompt_tokens = 0;  ///< In `context`
  OrderedJson meta;
};

StudentInput student_input(const Pipeline& pipeline, const Row& row, const StudentOptions& options, bool tagged) {
  const PromptFrame frame = pipeline.chat().frame(row.prompt, {.enable_thinking = true});
  // A prompt that was recovered from the teacher's text may carry the template already.
  const bool templated = pipeline.chat().exists() && !trim(frame.after_question).empty() &&
                         row.prompt.ends_with(trim(frame.after_question));
  std::string prompt = templated ? row.prompt + "\n" : frame.context + frame.after_question;
  if (tagged && !trim(prompt).ends_with(think_open)) prompt += fmt::format("{}\n", think_open);

  StudentInput input{pipeline.tokenizer().encode(prompt)};
  const std::vector<TokenId> trace = pipeline.tokenizer().encode(bare_trace(row.think));
  input.prompt_tokens = std::ssize(input.context);
  input.meta = {{"prompt_tokens", input.prompt_tokens}, {"think_tokens", trace.size()}};
  if (options.method.trace != Method::Trace::none)
    input.context.insert(input.context.end(), trace.begin(), trace.end());
  if (options.method.trace == Method::Trace::tail) {
    const auto first = input.context.begin() + (options.compress_prompt_kv ? 0 : input.prompt_tokens);
    input.context.erase(first, input.context.end() - std::min(options.method.mem_len, input.context.end() - first));
  }
  return input;
}

std::string fitted_spec(const std::string& name, int64_t mem_len) {
  const std::string method = detail::fold_name(name);
  std::string snapkv = fmt::format("snapkv(window_size={})", std::clamp<int64_t>(mem_len / 4, 1, 64));
  if (method == "snapkv") return snapkv;
  if (method == "adakv") return fmt::format("adakv({})", snapkv);
  if (method == "chunkkv")
    return fmt::format("chunkkv({}, chunk_length={})", snapkv, std::clamp<int64_t>(mem_len / 4, 1, 20));
  if (method == "lagkv") return fmt::format("lagkv(lag_size={})", std::clamp<int64_t>(mem_len / 8, 2, 128));
  if (method != "pyramidkv") return name;
  const int64_t window = std::clamp<int64_t>(mem_len / 32, 1, 64);
  return fmt::format("pyramidkv(window_size={}, beta={})", window, std::clamp<int64_t>(mem_len / (window + 1), 1, 20));
}

}  // namespace

Method Method::make(const Registry& registry, const std::string& name, int64_t mem_len) {
  if (mem_len < 1) fail("mem_len must be at least 1, but got {}", mem_len);
  const std::string control = detail::fold_name(name);
  if (control == "full") return {"full", Trace::whole, {}, mem_len};
  if (control == "notrace") return {"no_trace", Trace::none, {}, mem_len};
  if (control == "tail") return {"tail", Trace::tail, {}, mem_len};
  const AnyPress press = registry.make(fitted_spec(name, mem_len));
  try {
    return {name, Trace::whole, press.with(Budget::count(mem_len)), mem_len};
  } catch (const TakesNoBudget&) {
    return {name, Trace::whole, press, mem_len, true};
  }
}

void run_teacher(const Pipeline& pipeline, std::span<const Row> problems, const TeacherOptions& options,
                 const RowSink& sink) {
  options.generate.validate();
  const AnyPress press = options.press.bound_to(pipeline.model().info());
  const bool tagged = has_think_tags(pipeline);
  const size_t closing = pipeline.prompt_info(true).closing.size();
  std::vector<size_t> prompt_tokens;
  for (const Row& row : problems) {
    prompt_tokens.push_back(pipeline.context_tokens(row.prompt, true).size() + closing);
    check_length(pipeline.model(), row, prompt_tokens.back());
  }

  const auto start = [&](size_t i) {
    CompressOptions cache = options.cache;
    AnswerOptions answer{options.generate};
    cache.enable_thinking = true;
    cache.session.seed = answer.generate.seed = detail::mix(options.generate.seed, problems[i].index);
    return pipeline.request(pipeline.compress(problems[i].prompt, press, cache), "", answer);
  };
  run_rows(pipeline.model(), problems.size(), options.batch_size, start, [&](int64_t i, const Generation& reply) {
    const auto tokens = std::span(reply.tokens).first(reply.tokens.size() - (reply.stopped ? 1 : 0));
    const auto [thought, answer] = split_reply(pipeline.tokenizer(), tokens);
    Row row = problems[i];
    row.think = bare_trace(thought);
    row.teacher_text = trim(answer.value_or(""));
    row.meta = detail::dump({{"role", "teacher"},
                             {"prompt_tokens", prompt_tokens[i]},
                             {"think_tokens", pipeline.tokenizer().encode(row.think).size()},
                             {"generated_tokens", reply.tokens.size()},
                             {"finish_reason", reply.stopped ? "stop" : "length"},
                             {"think_tags", tagged},
                             {"truncated", !answer && (tagged || !reply.stopped)},
                             {"kept_per_head", reply.session.stats().entries_per_head()},
                             {"cache_bytes", reply.session.stats().bytes},
                             {"batch_size", options.batch_size}});
    sink(row, reply.session.warnings());
  });
}

void run_student(const Pipeline& pipeline, std::span<const Row> traces, const StudentOptions& options,
                 const RowSink& sink) {
  options.generate.validate();
  const Model& model = pipeline.model();
  const AnyPress press = options.method.press.bound_to(model.info());
  const bool tagged = has_think_tags(pipeline);
  const std::vector<TokenId> closing = pipeline.tokenizer().encode(tagged ? "\n</think>\n\n" : "\n\nFinal answer:");
  for (const Row& row : traces)
    check_length(model, row, student_input(pipeline, row, options, tagged).context.size() + closing.size());

  std::map<int64_t, OrderedJson> metas;
  const auto record_cache = [](OrderedJson& meta, const Session& session) {
    meta.update({{"kept_per_head", session.stats().entries_per_head()}, {"cache_bytes", session.stats().bytes}});
  };
  const auto start = [&](size_t i) {
    StudentInput input = student_input(pipeline, traces[i], options, tagged);
    SessionOptions settings = options.cache.session;
    GenerateOptions generate = options.generate;
    settings.protected_tokens = options.compress_prompt_kv ? 0 : input.prompt_tokens;
    settings.seed = generate.seed = detail::mix(options.generate.seed, traces[i].index);
    Session session(model.info(), press, settings);
    model.prefill(session, input.context, {.chunk = options.cache.prefill_chunk, .prompt = pipeline.prompt_info(true)});
    record_cache(metas[static_cast<int64_t>(i)] = std::move(input.meta), session);
    return GenerationRequest{std::move(session), closing, generate};
  };
  run_rows(model, traces.size(), options.batch_size, start, [&](int64_t i, const Generation& reply) {
    OrderedJson meta = std::move(metas.extract(i).mapped());
    if (press && !press->schedule().context) record_cache(meta, reply.session);  // It compressed only later.
    meta.update({{"role", "student"},
                 {"method", options.method.name},
                 {"mem_len", options.method.mem_len},
                 {"generated_tokens", reply.tokens.size()},
                 {"finish_reason", reply.stopped ? "stop" : "length"},
                 {"batch_size", options.batch_size}});
    Row row = traces[i];
    row.student_text =
        trim(pipeline.tokenizer().decode(std::span(reply.tokens).first(reply.tokens.size() - (reply.stopped ? 1 : 0))));
    row.meta = detail::dump(meta);
    sink(row, reply.session.warnings());
  });
}

}  // namespace kvpress
