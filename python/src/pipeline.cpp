#include <kvpress/model/devices.hpp>
#include <kvpress/pipeline/conversation.hpp>
#include <kvpress/press/registry.hpp>

#include "bindings.hpp"
#include "core/fail.hpp"
#include "ops/type_names.hpp"

namespace kvpress::python {
namespace {

using Documents = std::vector<std::pair<std::string, bool>>;
using Messages = std::vector<std::pair<std::string, std::string>>;
using OnToken = decltype(GenerationRequest::on_token);

std::vector<Document> documents_of(const Documents& given) {
  std::vector<Document> documents;
  for (const auto& [text, protect] : given) documents.push_back({text, protect});
  return documents;
}

/// `callback`, which may be empty, after a look for Ctrl-C.
template <class Argument>
std::function<void(Argument)> interruptible(std::function<void(Argument)> callback) {
  return [callback = std::move(callback)](Argument argument) {
    check_signals();
    if (callback) callback(argument);
  };
}

CompressOptions interruptible(CompressOptions options) {
  options.progress = interruptible(std::move(options.progress));
  return options;
}

AnswerOptions interruptible(AnswerOptions options) {
  options.on_text = interruptible(std::move(options.on_text));
  return options;
}

Pipeline load_pipeline(const std::string& name, const std::string& dtype, const std::string& weights,
                       const std::vector<std::string>& devices, const PromptOptions& prompts) {
  ModelOptions options{.dtype = detail::float_type_named(dtype), .devices = {}};
  if (!options.dtype && dtype != "auto")
    detail::fail("dtype must be auto, float32, bfloat16 or float16, but got {:?}", dtype);
  if (!weights.empty() && weights != "int8" && weights != "int4")
    detail::fail("weights must be int8 or int4, but got {:?}", weights);
  if (!weights.empty()) options.weights = weights == "int8" ? WeightFormat::int8 : WeightFormat::int4;
  for (const std::string& device : devices) options.devices.push_back(parse_device(device));
  return downloader().retry([&] { return Pipeline::load(name, options, prompts); });
}

/// Makes the press that a saved cache names.
auto saved_press(const Registry& registry, const Pipeline& pipeline) {
  return [&](const std::string& spec) { return bind_press(registry.make(spec), pipeline.model().info()); };
}

/// A new context, as other threads may be reading the old one.
Context with_documents(const Pipeline& pipeline, const Context& context, const Documents& documents,
                       const CompressOptions& options) {
  Context longer = context.fork();
  if (options.session.cache_limit != 0) longer.session.set_cache_limit(options.session.cache_limit);
  pipeline.add_documents(longer, documents_of(documents), interruptible(options));
  return longer;
}

Answer answer_question(const Pipeline& pipeline, const Context& context, std::string_view question,
                       const AnswerOptions& options, const OnToken& on_token) {
  GenerationRequest request = pipeline.request(context.fork(), question, options);
  request.on_token = on_token;
  return pipeline.complete(std::move(request), interruptible(options.on_text));
}

/// Binds a field of a member as if it were the options' own.
template <class Options, class Member, class Field>
void bind_inner(py::class_<Options>& options, const char* name, Member Options::* member, Field Member::* field) {
  options.def_property(
      name, [=](const Options& self) { return self.*member.*field; },
      [=](Options& self, Field value) { self.*member.*field = std::move(value); });
}

void bind_options(py::module_& module) {
  py::class_<PromptOptions>(module, "PromptOptions")
      .def(py::init<std::filesystem::path, bool>(), "chat_template"_a, "control_tokens_as_text"_a);

  py::class_<CompressOptions> compress(module, "CompressOptions");
  compress.def(py::init())
      .def_property("cache_dtype", nullptr,
                    [](CompressOptions& self, const std::optional<std::string>& name) {
                      self.session = with_named_cache_type(self.session, name);
                    })
      .def_readwrite("prefill_chunk", &CompressOptions::prefill_chunk)
      .def_readwrite("enable_thinking", &CompressOptions::enable_thinking)
      .def_readwrite("progress", &CompressOptions::progress)
      .def_readwrite("system", &CompressOptions::system)
      .def_readwrite("protect_system", &CompressOptions::protect_system)
      .def_readwrite("question_tokens", &CompressOptions::question_tokens)
      .def_readwrite("answer_tokens", &CompressOptions::answer_tokens);
  bind_inner(compress, "protected_tokens", &CompressOptions::session, &SessionOptions::protected_tokens);
  bind_inner(compress, "seed", &CompressOptions::session, &SessionOptions::seed);
  bind_inner(compress, "cache_limit", &CompressOptions::session, &SessionOptions::cache_limit);

  py::class_<AnswerOptions> answer(module, "AnswerOptions");
  answer.def(py::init())
      .def_readwrite("answer_prefix", &AnswerOptions::answer_prefix)
      .def_readwrite("on_text", &AnswerOptions::on_text);
  const auto generating = [&](const char* name, auto field) {
    bind_inner(answer, name, &AnswerOptions::generate, field);
  };
  generating("max_new_tokens", &GenerateOptions::max_new_tokens);
  generating("temperature", &GenerateOptions::temperature);
  generating("top_p", &GenerateOptions::top_p);
  generating("top_k", &GenerateOptions::top_k);
  generating("repetition_penalty", &GenerateOptions::repetition_penalty);
  generating("seed", &GenerateOptions::seed);
  generating("ignore_stop_tokens", &GenerateOptions::ignore_stop_tokens);
  generating("stop", &GenerateOptions::stop);
  generating("protect_prompt", &GenerateOptions::protect_prompt);
}

void bind_conversation(py::module_& module) {
  py::class_<Conversation>(module, "Conversation")
      .def(py::init(
          [](const Pipeline& pipeline, const AnyPress& press, const CompressOptions& options, const Messages& given) {
            std::vector<Message> opening;
            for (const auto& [role, content] : given) opening.push_back({role, content});
            return Conversation(pipeline, press, interruptible(options), std::move(opening));
          }))
      .def_static("from_context",
                  [](const Pipeline& pipeline, const Context& context, const CompressOptions& options) {
                    return Conversation::from_context(pipeline, context, interruptible(options));
                  })
      .def_static(
          "load",
          [](const Pipeline& pipeline, const std::filesystem::path& file, const CompressOptions& options,
             const Registry& registry) {
            return Conversation::load(pipeline, file, interruptible(options), saved_press(registry, pipeline));
          },
          WithoutGil())
      .def("save", &Conversation::save, WithoutGil())
      .def(
          "say",
          [](Conversation& chat, std::string_view text, const AnswerOptions& options) {
            return chat.say(text, interruptible(options));
          },
          WithoutGil())
      .def(
          "add_documents",
          [](Conversation& chat, const Documents& documents) { chat.add_documents(documents_of(documents)); },
          WithoutGil())
      .def("messages",
           [](const Conversation& chat) {
             Messages messages;
             for (const Message& message : chat.messages()) messages.emplace_back(message.role, message.content);
             return messages;
           })
      .def_property_readonly("session", &Conversation::session);
}

}  // namespace

void bind_pipeline(py::module_& module) {
  bind_options(module);

  py::class_<Context>(module, "Context")
      .def_readonly("session", &Context::session)
      .def("tokens", &Context::tokens)
      .def("fork", &Context::fork, WithoutGil())
      .def("save", &Context::save, WithoutGil());

  py::class_<Answer>(module, "Answer")
      .def_readonly("session", &Answer::session)
      .def_readonly("text", &Answer::text)
      .def_readonly("tokens", &Answer::tokens)
      .def_readonly("logprobs", &Answer::logprobs)
      .def_readonly("stopped", &Answer::stopped);

  py::class_<Pipeline>(module, "Pipeline")
      .def(py::init(&load_pipeline), WithoutGil())
      // Nothing in Python writes to it, but pybind11 has no holder for a constant.
      .def("model",
           [](const Pipeline& pipeline) { return std::const_pointer_cast<ModelInfo>(pipeline.model().info()); })
      .def("decode",
           [](const Pipeline& pipeline, const std::vector<TokenId>& tokens) {
             return pipeline.tokenizer().decode(tokens, /*keep_special=*/true);
           })
      .def("context_tokens", &Pipeline::context_tokens, WithoutGil())
      .def(
          "compress",
          [](const Pipeline& pipeline, const Documents& documents, const AnyPress& press,
             const CompressOptions& options) {
            return pipeline.compress_documents(documents_of(documents), press, interruptible(options));
          },
          WithoutGil())
      .def("with_documents", with_documents, WithoutGil())
      .def(
          "load_context",
          [](const Pipeline& pipeline, const std::filesystem::path& file, const Registry& registry) {
            return pipeline.load_context(file, saved_press(registry, pipeline));
          },
          WithoutGil())
      .def("answer", answer_question, WithoutGil());

  bind_conversation(module);
}

}  // namespace kvpress::python
