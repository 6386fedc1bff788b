#include <ATen/ATen.h>

#include <kvpress/session/step.hpp>

#include "bindings.hpp"
#include "core/activation_type.hpp"
#include "core/fail.hpp"
#include "store/driver.hpp"

namespace kvpress::python {
namespace {

/// A step, with the model that its activations must fit.
struct OpenStep {
  Step& step;
  const ModelInfo& model;
};
using LentStep = Lent<const OpenStep>;

/// Takes [1, heads, tokens, dim], as transformers has them, and returns [1, tokens, heads, dim] in the queries' type.
at::Tensor attend(const LentStep& open, int64_t layer, const at::Tensor& queries, const at::Tensor& keys,
                  const at::Tensor& values, const std::optional<at::Tensor>& hidden_states) {
  const at::ScalarType type = detail::activation_type(open->model.dtype, queries.device());
  const auto by_token = [&](const at::Tensor& heads) { return heads[0].transpose(0, 1).to(type).contiguous(); };
  const Activations activations{.queries = by_token(queries),
                                .keys = by_token(keys),
                                .values = by_token(values),
                                .hidden_states = hidden_states ? (*hidden_states)[0].to(type) : at::Tensor()};
  return open->step.attend(layer, activations).to(queries.scalar_type()).unsqueeze(0);
}

/// Returns what `forward` does. It gets a step of `tokens` for each of `sessions`.
py::object run_step(const std::vector<Session*>& sessions, const std::vector<int64_t>& tokens, Phase phase,
                    const py::object& forward) {
  std::vector<Step::Sequence> sequences;
  for (size_t i = 0; i < sessions.size(); ++i) sequences.push_back({sessions[i], tokens.at(i), phase});
  const std::shared_ptr<const ModelInfo> model = sessions.at(0)->model();
  Step step(sequences);
  py::object result = LentStep::to(forward, {step, *model});
  {
    const WithoutGil::type guards;
    step.finish();
  }
  return result;
}

py::dict fields_of(const Pass& pass) {
  std::map<std::pair<int64_t, std::string>, std::pair<at::Tensor, at::Tensor>> adapter;
  if (pass.adapter != nullptr) {
    for (const auto& [place, factors] : pass.adapter->factors) adapter[place] = {factors.down, factors.up};
  }
  std::vector<std::pair<int64_t, int64_t>> branches;
  for (const Pass::Branch& branch : pass.branches) branches.emplace_back(branch.index, branch.tokens);
  return py::dict("tokens"_a = std::vector(pass.tokens.begin(), pass.tokens.end()), "embeddings"_a = pass.embeddings,
                  "adapter"_a = adapter, "logit_rows"_a = std::vector(pass.logit_rows.begin(), pass.logit_rows.end()),
                  "branches"_a = branches);
}

void finish_context(Session& session, const std::vector<TokenId>& tokens, const py::object& forward,
                    const PromptInfo& prompt) {
  const std::shared_ptr<const ModelInfo> model = session.model();
  const auto run_model = [&](Step& step, const Pass& pass) {
    in_python([&] {
      const py::object logits = LentStep::to(forward, {step, *model}, fields_of(pass));
      if (pass.logits != nullptr && !logits.is_none()) *pass.logits = logits.cast<at::Tensor>();
    });
  };
  session.finish_context(tokens, run_model, prompt);
}

py::dict stats_of(const Session& session) {
  const CacheStats stats = session.stats();
  return py::dict("tokens"_a = stats.tokens, "entries"_a = stats.entries, "heads"_a = stats.heads,
                  "bytes"_a = stats.bytes, "uncompressed_bytes"_a = stats.uncompressed_bytes,
                  "peak_bytes"_a = stats.peak_bytes, "press_state_bytes"_a = stats.press_state_bytes,
                  "shared_bytes"_a = stats.shared_bytes);
}

py::list choices_of(const Session& session) {
  py::list all;
  for (const Choice& choice : session.choices()) {
    all.append(py::dict("tokens"_a = choice.tokens, "shrink"_a = choice.shrink(), "kept"_a = choice.kept,
                        "cache_dtype"_a = detail::name_of({choice.key_type, choice.value_type}),
                        "expected_kl"_a = choice.expected_kl));
  }
  return all;
}

void bind_model_info(py::module_& module) {
  py::class_<LayerInfo>(module, "LayerInfo")
      .def(py::init([](const at::Tensor& frequencies, double attention_factor, int64_t window, at::Device device,
                       const std::function<at::Tensor()>& output_projection) {
             const auto shared = [output_projection] {
               return std::make_shared<const at::Tensor>(output_projection());
             };
             return LayerInfo{Rope(frequencies, attention_factor), window, device, shared};
           }),
           "frequencies"_a, "attention_factor"_a, "sliding_window"_a, "device"_a, "output_projection"_a);

  py::class_<ModelInfo, std::shared_ptr<ModelInfo>>(module, "ModelInfo")
      .def(py::init())
      .def_readwrite("name", &ModelInfo::name)
      .def_readwrite("layers", &ModelInfo::layers)
      .def_readwrite("query_heads", &ModelInfo::query_heads)
      .def_readwrite("kv_heads", &ModelInfo::kv_heads)
      .def_readwrite("head_dim", &ModelInfo::head_dim)
      .def_readwrite("hidden_size", &ModelInfo::hidden_size)
      .def_readwrite("attention_scale", &ModelInfo::attention_scale)
      .def_readwrite("dtype", &ModelInfo::dtype);

  py::class_<PromptInfo>(module, "PromptInfo")
      .def(py::init())
      .def_readwrite("encode", &PromptInfo::encode)
      .def_readwrite("opening_tokens", &PromptInfo::opening_tokens)
      .def_readwrite("closing", &PromptInfo::closing);
}

}  // namespace

SessionOptions with_named_cache_type(const SessionOptions& options, const std::optional<std::string>& name) {
  if (name.value_or("auto") == "auto") return detail::with_cache_type(options, std::nullopt);
  const std::optional<detail::CacheType> type = detail::cache_type_named(*name);
  if (!type) detail::fail("cache_dtype must be a type such as float16, int8, int4 or k4v2, but got {:?}", *name);
  return detail::with_cache_type(options, type);
}

void bind_sessions(py::module_& module) {
  bind_model_info(module);

  py::enum_<Phase>(module, "Phase")
      .value("context", Phase::context)
      .value("question", Phase::question)
      .value("generated", Phase::generated);

  py::class_<Session>(module, "Session")
      .def(py::init([](const std::shared_ptr<ModelInfo>& model, const AnyPress& press,
                       const std::optional<std::string>& cache_dtype, int64_t protected_tokens, uint64_t seed) {
        return Session(model, press,
                       with_named_cache_type({.protected_tokens = protected_tokens, .seed = seed}, cache_dtype));
      }))
      .def("fork", &Session::fork, WithoutGil())
      .def("protect_next", &Session::protect_next, WithoutGil())
      .def("announce_context", [](Session& session, int64_t tokens) { session.announce_context(tokens); })
      .def("finish_context", finish_context, WithoutGil())
      .def("spec", [](const Session& session) { return session.press().spec(); })
      .def("warn", &Session::warn)
      .def("tokens_seen", &Session::tokens_seen)
      .def("stats", stats_of)
      .def("choices", choices_of)
      .def("kept", &Session::kept, WithoutGil())
      .def("warnings", &Session::warnings)
      .def(
          "dense",
          [](const Session& session, int64_t layer) {
            const DenseLayer dense = session.dense(layer);
            return std::tuple(dense.keys, dense.values, dense.positions);
          },
          WithoutGil());

  py::class_<LentStep>(module, "Step")
      .def("positions", [](const LentStep& open) { return open->step.positions(); })
      .def("attend", attend, WithoutGil());
  module.def("run_step", run_step);
}

}  // namespace kvpress::python
