#include "session/session_runner.hpp"

#include <c10/util/ScopeExit.h>

#include "core/fail.hpp"
#include "press/layer_parts.hpp"
#include "press/probe_queries.hpp"
#include "session/branches.hpp"
#include "session/step_run.hpp"

namespace kvpress::detail {

SessionRunner::SessionRunner(std::shared_ptr<Session::State> state, std::span<const TokenId> context,
                             const Hooks& hooks, const PromptInfo& info)
    : state_(std::move(state)),
      tokens_(std::exchange(state_->cursor.waiting, {})),
      first_position_(state_->cursor.tokens_seen - std::ssize(context) - std::ssize(tokens_)),
      forward_(hooks.forward),
      pause_(hooks.pause),
      prompt_(info) {
  if (state_->settings.tends_chat()) chat_.emplace(*state_, std::ssize(tokens_), tokens_);
  tokens_.insert(tokens_.end(), context.begin(), context.end());
  open_layers();
}

void SessionRunner::press() {
  const auto release = c10::make_scope_exit([this] { hold(0); });
  state_->settings.press->after_context(*this);
  if (state_->cursor.waiting.empty() || tokens_.empty()) return;
  for (SessionLayer& layer : state_->layers) {
    if (layer.is_pressed()) layer.cache.seal(Hold::pressed);
  }
}

int64_t SessionRunner::later_tokens() const {
  return std::max<int64_t>(0, state_->cursor.announced.end - state_->cursor.tokens_seen);
}

Entries SessionRunner::entries(const Layer& layer, TokenRange positions) {
  return LayerAccess::parts(layer).cache->entries_in(positions);
}

void SessionRunner::pause() {
  if (pause_) pause_();
}

void SessionRunner::hold(int64_t bytes) {
  if (bytes < 0) fail("{} cannot hold {} bytes", state_->settings.press->press_name(), bytes);
  state_->meter.set_working(bytes);
}

std::optional<int64_t> SessionRunner::spare_bytes() const {
  const int64_t limit = state_->settings.options.cache_limit;
  return limit > 0 ? std::optional(limit - state_->meter.held() + state_->meter.working()) : std::nullopt;
}

void SessionRunner::probe(std::span<const TokenId> probe_tokens, const std::function<void(const Layer&)>& visit) {
  Branches::probe(*state_, forward_, probe_tokens, visit);
  open_layers();
}

void SessionRunner::probe_each(std::span<const std::vector<TokenId>> probes, TokenRange shown,
                               const QueryVisitor& visit) {
  constexpr int64_t most_opening_tokens = 64;
  constexpr int64_t near_tokens = 512;
  Branches::Shown seen{.of_rounded = {shown.first - near_tokens, shown.end + near_tokens}};
  const TokenRange all = range();
  shown = {std::clamp(shown.first, all.first, all.end), std::clamp(shown.end, all.first, all.end)};
  if (shown.size() > 0 && shown.size() < all.size()) {
    const int64_t opening = std::clamp(prompt_.opening_tokens, sink_entries, most_opening_tokens);
    seen.of_tail = {{all.first, std::min(all.first + opening, shown.first)}, shown};
  }
  std::vector<Branches::Feed> feeds;
  std::vector<int64_t> lengths;
  for (const std::vector<TokenId>& probe : probes) {
    feeds.push_back({std::ssize(feeds), probe});
    lengths.push_back(std::ssize(probe));
  }
  Branches branches(*state_, forward_, std::ssize(probes), {}, seen);
  branches.observe(feeds, [&](int64_t index, const Activations& asked) {
    if (!state_->layers[index].is_pressed()) return;
    const Layer layer = state_->layers[index].open({}, Activations{.output_projection = asked.output_projection});
    visit(layer, probe_queries(layer, asked, lengths, all.first == 0 ? std::min(sink_entries, shown.first) : 0));
  });
}

void SessionRunner::extend(const Pass& pass) {
  if (!rehearsed_.empty()) fail("{} cannot wrap a press that adds entries", state_->settings.press->press_name());
  // The rest of an announced context comes that much later.
  if (state_->cursor.tokens_seen < state_->cursor.announced.end) {
    state_->cursor.announced.first += pass.size();
    state_->cursor.announced.end += pass.size();
  }
  const Intake intake{pass.size()};
  Step step =
      StepAccess::watched(std::array{StepBatch::Sequence(state_, intake)}, [&](int64_t index, const Activations&) {
        // The press has yet to choose among the entries of its own layers.
        if (SessionLayer& layer = state_->layers[index]; !layer.is_pressed()) layer.trim_to_window(intake);
      });
  forward_(step, pass);
  step.finish();
  open_layers();
}

std::vector<at::Tensor> SessionRunner::rehearse(const std::function<void()>& act) {
  if (!rehearsed_.empty()) fail("{} cannot wrap a press that rehearses too", state_->settings.press->press_name());
  for (const Layer& layer : layers_) rehearsed_.push_back(at::ones_like(layer.positions(), at::kBool));
  open_layers();
  act();
  std::vector<at::Tensor> masks = std::exchange(rehearsed_, {});
  open_layers();
  return masks;
}

std::vector<Runner::Continuation> SessionRunner::continue_each(std::span<const std::vector<TokenId>> prompts,
                                                               int64_t most_tokens, std::optional<TokenId> stop) {
  if (most_tokens < 1) fail("a continuation cannot have at most {} tokens", most_tokens);
  Branches branches(*state_, forward_, std::ssize(prompts));
  std::vector<Continuation> all;
  std::vector<Branches::Feed> feeds;
  for (const std::vector<TokenId>& prompt : prompts) {
    all.push_back({prompt});
    feeds.push_back({std::ssize(feeds), prompt, 1});
  }
  at::Tensor rows;  // [prompts, most_tokens, vocab]
  while (!feeds.empty()) {
    const at::Tensor logits = branches.feed(feeds);
    if (!logits.defined()) return {};
    if (!rows.defined()) rows = at::empty({logits.size(0), most_tokens, logits.size(1)});
    const at::Tensor best = logits.argmax(1);
    for (int64_t row = 0; const Branches::Feed& feed : std::exchange(feeds, {})) {
      std::vector<TokenId>& answer = all[feed.branch].answer;
      rows[feed.branch][std::ssize(answer)] = logits[row];
      answer.push_back(best[row++].item<TokenId>());
      if (answer.back() != stop && std::ssize(answer) < most_tokens)
        feeds.push_back({feed.branch, std::span(answer).last(1), 1});
    }
  }
  for (int64_t i = 0; i < std::ssize(all); ++i) all[i].logits = rows[i].narrow(0, 0, std::ssize(all[i].answer));
  return all;
}

std::vector<at::Tensor> SessionRunner::logits_with(std::span<const Replacement> replacements,
                                                   std::span<const Continuation> known) {
  check_count(replacements);
  std::vector<std::vector<TokenId>> texts;
  texts.reserve(known.size());
  std::vector<Branches::Feed> feeds;
  std::vector<int64_t> lengths;
  for (const auto& [prompt, answer, logits] : known) {
    if (prompt.empty() || answer.empty()) fail("a continuation needs a prompt and an answer");
    std::vector<TokenId>& text = texts.emplace_back(prompt);
    text.insert(text.end(), answer.begin(), answer.end() - 1);
    feeds.push_back({std::ssize(feeds), text, std::ssize(answer)});
    lengths.push_back(std::ssize(answer));
  }
  return Branches(*state_, forward_, std::ssize(known), replacements).feed(feeds).split_with_sizes(lengths);
}

void SessionRunner::adopt(std::span<const Replacement> replacements) {
  check_count(replacements);
  for (size_t i = 0; i < layers_.size(); ++i) LayerAccess::parts(layers_[i]).cache->replace_tail(replacements[i]);
}

void SessionRunner::check_count(std::span<const Replacement> replacements) const {
  if (replacements.size() == layers_.size()) return;
  fail("{} gave replacements for {} of {} layers", state_->settings.press->press_name(), replacements.size(),
       layers_.size());
}

void SessionRunner::open_layers() {
  layers_.clear();
  for (SessionLayer& layer : state_->layers) {
    if (!layer.is_pressed()) continue;
    layers_.push_back(layer.open());
    if (!rehearsed_.empty()) LayerAccess::rehearse(layers_.back(), rehearsed_[layers_.size() - 1]);
  }
}

}  // namespace kvpress::detail
