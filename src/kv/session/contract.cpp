#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>

#include <kvpress/session/contract.hpp>
#include <kvpress/session/step.hpp>

#include "core/activation_type.hpp"
#include "core/fail.hpp"
#include "core/hash.hpp"
#include "session/read_only_check.hpp"

namespace kvpress {
namespace {

constexpr int64_t context_tokens = 200;
constexpr int64_t long_context_tokens = 2000;

/// Stands in for a model. Activations depend on the seed, the layer and the step's first position alone.
class Driver {
 public:
  explicit Driver(const ModelInfo& model) : model_(std::make_shared<const ModelInfo>(model)) {}

  Session unfinished_context(const AnyPress& press, int64_t tokens, const SessionOptions& options = {}) const {
    Session session(model_, press, options);
    if (tokens > 0) feed(session, tokens, Phase::context, 0);
    return session;
  }

  Session context(const AnyPress& press, int64_t tokens, const SessionOptions& options = {}) const {
    Session session = unfinished_context(press, tokens, options);
    session.finish_context(std::vector<TokenId>(tokens), [&](Step& step, const Pass& pass) {
      const at::Tensor attended = run(step, 0);
      if (pass.logits == nullptr) return;
      *pass.logits = attended.index_select(0, at::tensor(at::ArrayRef(pass.logit_rows.data(), pass.logit_rows.size())));
    });
    return session;
  }

  /// Feeds a question and some generated tokens, and returns the last attention outputs.
  at::Tensor answer(Session& session, uint64_t seed, int64_t question_tokens = 5, int64_t generated = 6) const {
    at::Tensor output = feed(session, question_tokens, Phase::question, seed);
    for (int64_t i = 0; i < generated; ++i) output = feed(session, 1, Phase::generated, seed);
    return output;
  }

 private:
  at::Tensor feed(Session& session, int64_t tokens, Phase phase, uint64_t seed) const {
    Step step(session, tokens, phase);
    return step.finish(run(step, seed));
  }

  /// [tokens, the outputs of all layers]
  at::Tensor run(Step& step, uint64_t seed) const {
    const ModelInfo& model = *model_;
    at::Generator random = at::detail::createCPUGenerator(detail::mix(seed, step.positions()[0].item<int64_t>()));
    std::vector<at::Tensor> outputs;
    for (int64_t layer = 0; layer < std::ssize(model.layers); ++layer) {
      const at::Device device = model.layers[layer].device;
      const auto draw = [&](at::IntArrayRef shape) {
        return at::randn(shape, random, at::kFloat).to(device, detail::activation_type(model.dtype, device));
      };
      const HeadShape own = model.shape_of(layer);
      const auto heads = [&](int64_t count) { return draw({step.tokens(), count, own.head_dim}); };
      const Activations activations{heads(own.query_heads), heads(own.kv_heads), heads(own.kv_heads),
                                    draw({step.tokens(), model.hidden_size}),
                                    draw({model.hidden_size, own.query_heads * own.head_dim})};
      outputs.push_back(step.attend(layer, activations).to(at::kCPU, at::kFloat).flatten(1));
    }
    return at::cat(outputs, 1);
  }

  std::shared_ptr<const ModelInfo> model_;
};

template <class... Arguments>
void require(bool holds, fmt::format_string<Arguments...> message, Arguments&&... arguments) {
  if (!holds) detail::fail<Error>(message, std::forward<Arguments>(arguments)...);
}

std::optional<AnyPress> budgeted(const AnyPress& press, Budget budget) {
  try {
    return press.with(budget);
  } catch (const TakesNoBudget&) {
    return std::nullopt;
  }
}

void check_cache(const Session& session) {
  const ModelInfo& model = *session.model();
  double allowed = 0;
  for (int64_t layer = 0; const auto& heads : session.kept()) {
    const auto entry_bytes = static_cast<double>(2 * model.shape_of(layer++).head_dim * at::elementSize(model.dtype));
    for (const std::vector<int32_t>& head : heads) {
      require(std::ranges::adjacent_find(head, std::greater_equal()) == head.end(), "entries are out of token order");
      allowed += entry_bytes * (1.15 * static_cast<double>(head.size()) + 64);
    }
  }
  const CacheStats stats = session.stats();
  require(static_cast<double>(stats.bytes) <= allowed, "{} bytes hold only {} entries", stats.bytes, stats.entries);
}

/// A press that names no target() may read a ratio in its own way, such as a share of heads, but it must act on it.
void check_own_ratio(const Driver& driver, const AnyPress& aimed, double ratio) {
  const Session session = driver.context(aimed, long_context_tokens);
  const double removed = session.stats().compression_ratio();
  require(removed >= ratio / 2 && 1 - removed >= (1 - ratio) / 2,
          "it takes a ratio of {}, but removes {:.2f} of {} tokens", ratio, removed, long_context_tokens);
  check_cache(session);
}

void check_budget(const Driver& driver, const AnyPress& press, Budget budget) {
  const std::optional<AnyPress> aimed = budgeted(press, budget);
  if (!aimed || !*aimed) return;
  const Schedule schedule = (*aimed)->schedule();
  if (!schedule.context && schedule.decoding && budget.as_ratio())
    return;  // It may be free to never shrink the context.
  Session session = driver.context(*aimed, context_tokens);
  if (!schedule.context) driver.answer(session, 1, budget.as_count().value_or(5), 0);
  const int64_t expected = budget.kept(schedule.context ? context_tokens : session.tokens_seen());
  const double kept = session.stats().entries_per_head();
  const bool met = std::abs(kept - static_cast<double>(expected)) < 1;
  if (!met && !(*aimed)->target() && budget.as_ratio()) return check_own_ratio(driver, *aimed, *budget.as_ratio());
  require(met, "heads keep {} entries on average, not {}", kept, expected);
  check_cache(session);
}

void check_ratio_zero(const Driver& driver, const AnyPress& press) {
  const std::optional<AnyPress> idle = budgeted(press, Budget::ratio(0));
  // Other members of a combination may have budgets of their own.
  const auto acts_alone = [&] {
    Session plain = driver.context(press, context_tokens);
    return press->target() || (plain.stats().compression_ratio() == 0 && !press->schedule().decoding);
  };
  if (!idle || !press || !acts_alone()) return;
  Session pressed = driver.context(*idle, context_tokens);
  // A press that acts later takes the context back into the tail, and attention adds up parts in another order.
  const bool acts_later = press->schedule().decoding || press->schedule().question;
  Session whole = acts_later ? driver.unfinished_context({}, context_tokens) : driver.context({}, context_tokens);
  require(driver.answer(pressed, 1).equal(driver.answer(whole, 1)) && pressed.kept() == whole.kept(),
          "the cache changed");
}

void check_short_inputs(const Driver& driver, const AnyPress& press) {
  for (const int64_t tokens : {0, 1, 2, 3, 4, 5, 6, 8, 9, 13, 32, 33, 64, 65}) {
    Session session = driver.context(press, tokens);
    require(driver.answer(session, 1, 1, 2).isfinite().all().item<bool>(), "attention is not finite after {} tokens",
            tokens);
    check_cache(session);
  }
}

void check_protection(const Driver& driver, const AnyPress& press) {
  constexpr int32_t protected_tokens = 20;
  Session session = driver.context(press, context_tokens, {.protected_tokens = protected_tokens});
  check_cache(session);
  driver.answer(session, 1);
  const KeptTokens kept = session.kept();
  for (size_t layer = 0; layer < kept.size(); ++layer) {
    const int64_t first = session.model()->layers[layer].first_visible(session.tokens_seen());
    for (const std::vector<int32_t>& head : kept[layer]) {
      const auto count =
          std::ranges::count_if(head, [&](int32_t token) { return token >= first && token < protected_tokens; });
      require(count >= protected_tokens - first, "a protected token is gone");
    }
  }
}

void check_read_only(const Driver& driver, const AnyPress& press) {
  for (const AnyPress& check : detail::read_only_checks(press))
    driver.context(check, context_tokens, {.cache_type = RowType::float32});
}

void check_forks(const Driver& driver, const AnyPress& press) {
  const Session context = driver.context(press, context_tokens);
  Session other = context.fork();
  Session fork = context.fork();
  driver.answer(other, 2);
  Session fresh = driver.context(press, context_tokens);
  require(fresh.kept() == context.kept(), "the same context gave another cache the second time");
  require(driver.answer(fork, 1).equal(driver.answer(fresh, 1)) && fork.kept() == fresh.kept(),
          "a fork differs from a fresh run");
  check_cache(fork);
}

}  // namespace

ModelInfo contract_model() {
  return {.name = "contract",
          .layers = std::vector(3, LayerInfo{Rope::standard(32, 1e4)}),
          .query_heads = 4,
          .kv_heads = 2,
          .head_dim = 32,
          .hidden_size = 96};
}

std::vector<std::string> check_contract(const Registry& registry, std::string_view spec, const ModelInfo& model) {
  const AnyPress press = registry.make(spec);
  const AnyPress active = budgeted(press, Budget::ratio(0.5)).value_or(press);
  const Driver driver(model);
  std::vector<std::string> faults;
  const auto check = [&](std::string_view rule, const std::function<void()>& test) {
    try {
      test();
    } catch (const std::exception& error) {
      const std::string_view reason = error.what();
      faults.push_back(fmt::format("{}: {}", rule, reason.substr(0, reason.find('\n'))));
    }
  };
  check("spec round trip", [&] {
    require(registry.make(active.spec()).spec() == active.spec(), "{} reads back otherwise", active.spec());
  });
  check("ratio", [&] { check_budget(driver, press, Budget::ratio(0.75)); });
  check("budget", [&] { check_budget(driver, press, Budget::count(37)); });
  check("ratio 0", [&] { check_ratio_zero(driver, press); });
  check("short inputs", [&] { check_short_inputs(driver, active); });
  check("forks", [&] { check_forks(driver, active); });
  check("protected tokens", [&] { check_protection(driver, active); });
  check("read only", [&] { check_read_only(driver, active); });
  return faults;
}

}  // namespace kvpress
