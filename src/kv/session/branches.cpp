#include "session/branches.hpp"

#include "session/step_run.hpp"

namespace kvpress::detail {
namespace {

/// Like a fork, but with the very tails of `source`.
std::shared_ptr<Session::State> borrower_of(const Session::State& source) {
  auto state = std::make_shared<Session::State>(source.settings, source.cursor);
  state->meter.set_limit(0);
  state->remarks = {};  // The source has had those of a new session, and an engine may have taken them away.
  for (size_t layer = 0; layer < source.layers.size(); ++layer) state->layers[layer].borrow(source.layers[layer]);
  return state;
}

}  // namespace

Branches::Branches(Session::State& source, const Session::Forward& forward) : source_(source), forward_(forward) {
  for (SessionLayer& layer : source.layers) layer.cache.refreeze();
}

Branches::Branches(Session::State& source, const Session::Forward& forward, int64_t count,
                   std::span<const Replacement> replacements, const std::optional<Shown>& shown)
    : Branches(source, forward) {
  const std::shared_ptr<Session::State> trunk = borrower_of(source);
  auto replacement = replacements.begin();
  for (auto layer = trunk->layers.begin(); replacement != replacements.end(); ++layer) {
    if (layer->is_pressed()) layer->cache.replace_tail(*replacement++);
  }
  for (SessionLayer& layer : trunk->layers) {
    if (layer.is_pressed() && shown) layer.cache.keep_rounded_in(shown->of_rounded);
    if (layer.is_pressed() && shown && !shown->of_tail.empty()) {
      layer.cache.set_tail_aside(shown->of_tail);
    } else {
      layer.cache.set_tail_aside();
    }
  }
  for (int64_t i = 0; i < count; ++i) states_.push_back(borrower_of(*trunk));
}

void Branches::probe(Session::State& source, const Session::Forward& forward, std::span<const TokenId> tokens,
                     const std::function<void(const Layer&)>& visit) {
  Branches only(source, forward);
  Session::State& branch = *only.states_.emplace_back(borrower_of(source));
  for (SessionLayer& layer : branch.layers) layer.cache.tail().charge_to(source.meter);
  only.run(std::array{Feed{.tokens = tokens}}, [&](int64_t index, const Activations& all) {
    SessionLayer& layer = branch.layers[index];
    if (layer.is_pressed()) visit(layer.open({std::ssize(tokens)}, all));
    layer.cache.clear();
  });
}

at::Tensor Branches::feed(std::span<const Feed> feeds) {
  return run(feeds, [](int64_t, const Activations&) {});
}

void Branches::observe(std::span<const Feed> feeds, const Watch& watch) {
  run(feeds, [&](int64_t layer, const Activations& all) {
    for (const Feed& feed : feeds) states_[feed.branch]->layers[layer].cache.clear();
    watch(layer, all);
  });
}

at::Tensor Branches::run(std::span<const Feed> feeds, const Watch& watch) {
  std::vector<StepBatch::Sequence> sequences;
  std::vector<TokenId> tokens;
  std::vector<int64_t> rows;
  std::vector<Pass::Branch> branches;
  for (const Feed& feed : feeds) {
    sequences.emplace_back(states_[feed.branch], Intake{std::ssize(feed.tokens)});
    branches.push_back({feed.branch, std::ssize(feed.tokens)});
    tokens.insert(tokens.end(), feed.tokens.begin(), feed.tokens.end());
    for (int64_t row = std::ssize(tokens) - feed.logits; row < std::ssize(tokens); ++row) rows.push_back(row);
  }
  at::Tensor logits;
  Step step = StepAccess::watched(sequences, watch);
  forward_(step,
           {.tokens = tokens, .logit_rows = rows, .logits = rows.empty() ? nullptr : &logits, .branches = branches});
  logits = step.finish(logits);
  for (const Feed& feed : feeds) {
    for (const std::string& warning : states_[feed.branch]->remarks.warnings) source_.remarks.warn(warning);
  }
  return logits;
}

}  // namespace kvpress::detail
