#include "session/branches.hpp"

#include <kvpress/session/step.hpp>

namespace kvpress::detail {
namespace {

/// A session without a press, whose tails are those of `source`.
std::shared_ptr<Session::State> borrower_of(const Session::State& source) {
  const SessionSettings settings(source.settings.model, {}, {.cache_type = source.settings.exact_type()});
  auto state = std::make_shared<Session::State>(settings, source.cursor);
  state->cursor.status = Status::ready;
  for (size_t layer = 0; layer < source.layers.size(); ++layer)
    state->layers[layer].cache.borrow(source.layers[layer].cache);
  return state;
}

}  // namespace

Branches::Branches(Session::State& source, int64_t count, const Session::Forward& forward,
                   std::span<const Replacement> replacements)
    : forward_(forward) {
  for (SessionLayer& layer : source.layers) layer.cache.refreeze();
  const std::shared_ptr<Session::State> trunk = borrower_of(source);
  auto replacement = replacements.begin();
  for (int64_t layer = 0; replacement != replacements.end(); ++layer) {
    if (trunk->layers[layer].is_pressed()) trunk->layers[layer].cache.replace_tail(*replacement++);
  }
  for (int64_t i = 0; i < count; ++i) {
    states_.push_back(borrower_of(*trunk));
    for (SessionLayer& layer : states_.back()->layers) layer.cache.set_tail_aside();
  }
}

at::Tensor Branches::feed(std::span<const Feed> feeds) {
  return run(feeds, [](int64_t, const Activations&) {});
}

void Branches::observe(std::span<const Feed> feeds, const Watch& watch) {
  run(feeds, [&](int64_t layer, const Activations& all) {
    for (const Feed& feed : feeds)
      states_[feed.branch]->layers[layer].cache.tail().drop_newest(std::ssize(feed.tokens));
    watch(layer, all);
  });
}

at::Tensor Branches::run(std::span<const Feed> feeds, const Watch& watch) {
  std::vector<Session> sessions;
  sessions.reserve(feeds.size());
  std::vector<Step::Sequence> sequences;
  std::vector<TokenId> tokens;
  std::vector<int64_t> rows;
  std::vector<Pass::Branch> branches;
  for (const Feed& feed : feeds) {
    sessions.push_back(SessionAccess::from(states_[feed.branch]));
    sequences.push_back({&sessions.back(), std::ssize(feed.tokens), Phase::context});
    branches.push_back({feed.branch, std::ssize(feed.tokens)});
    tokens.insert(tokens.end(), feed.tokens.begin(), feed.tokens.end());
    for (int64_t row = std::ssize(tokens) - feed.logits; row < std::ssize(tokens); ++row) rows.push_back(row);
  }
  at::Tensor logits;
  Step step(sequences, {.watch = &watch});
  forward_(step,
           {.tokens = tokens, .logit_rows = rows, .logits = rows.empty() ? nullptr : &logits, .branches = branches});
  return step.finish(logits);
}

}  // namespace kvpress::detail
