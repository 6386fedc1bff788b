#include "session/session_layer.hpp"

#include <ATen/ATen.h>

#include "core/fail.hpp"
#include "press/layer_parts.hpp"
#include "session/rounding_schedule.hpp"

namespace kvpress::detail {
namespace {

/// Finding a pressed head's expired entries costs a GPU a wait, so generation does it only once in this many tokens.
constexpr int64_t exact_trim_interval = 32;

at::Tensor last_rows(const at::Tensor& rows, int64_t count) {
  if (count <= 0 || !rows.defined()) return {};
  return count < rows.size(0) ? rows.slice(0, -count) : rows;
}

Activations last_tokens(Activations all, int64_t count) {
  for (at::Tensor* const rows : {&all.queries, &all.keys, &all.values, &all.hidden_states})
    *rows = last_rows(*rows, count);
  return all;
}

/// So that what a press does cannot depend on what happens to be at hand.
Activations as_declared(const Activations& all, const Needs& needs) {
  return {.queries = last_rows(all.queries, needs.step_queries()),
          .keys = all.keys,
          .values = all.values,
          .hidden_states = last_rows(all.hidden_states, needs.step_hidden_states()),
          .output_projection = needs.output_projection ? all.output_projection : at::Tensor()};
}

Activations recording_of(const Activations& all, const Needs& wanted) {
  const auto copy_of = [](const at::Tensor& rows) {
    return rows.defined() ? rows.clone(at::MemoryFormat::Contiguous) : rows;
  };
  return {.queries = copy_of(last_rows(all.queries, wanted.step_queries())),
          .hidden_states = copy_of(last_rows(all.hidden_states, wanted.hidden_states > 0 ? Needs::all : 0)),
          .output_projection = all.output_projection};
}

ChunkShare share_of_chunk(const Cursor::Announced& context, const Coverage& chunk) {
  const int64_t total = context.end - context.first;
  const bool is_whole = chunk.first <= context.first && chunk.end >= context.end;
  if (is_whole || total <= 0 || chunk.first >= context.end) return {};
  const auto place = [&](int64_t position) { return std::clamp<int64_t>(position - context.first, 0, total); };
  return {.begin = place(chunk.first), .end = place(chunk.end), .total = total};
}

}  // namespace

SessionLayer::SessionLayer(int64_t index, const SessionSettings& settings, const Cursor& cursor, Remarks& remarks,
                           ByteMeter& meter)
    : cache(settings.model->shape_of(index).kv_heads, {settings.exact_type(), settings.model->shape_of(index).head_dim},
            settings.model->layers[index].device, meter),
      press_watch(settings.model->layers[index].device),
      index_(index),
      settings_(settings),
      cursor_(cursor),
      remarks_(remarks) {}

bool SessionLayer::presses(Intake intake) const {
  if (!settings_.press || !is_pressed() || cursor_.is_protecting()) return false;
  if (cursor_.after(intake) <= settings_.options.protected_tokens) return false;
  const Phase phase = intake.phase;
  const Schedule& schedule = settings_.traits.schedule;
  // A decoding press watches the context too, to take note of its entries.
  return phase == Phase::context || schedule.decoding || (schedule.question && phase == Phase::question);
}

void SessionLayer::share(const SessionLayer& source) {
  borrow(source);
  cache.copy_tail();
}

void SessionLayer::borrow(const SessionLayer& source) {
  cache.borrow(source.cache);
  press_state = source.press_state;
}

bool SessionLayer::seals_after(Intake intake) const {
  if (cursor_.is_protecting()) return cursor_.after(intake) == cursor_.protect_until;
  if (intake.phase != Phase::context || settings_.options.record || cursor_.tokens_seen >= cursor_.announced.end)
    return false;
  return settings_.traits.needs_whole_context || cursor_.after(intake) == cursor_.announced.end;
}

void SessionLayer::make_room(Intake intake) {
  if (cursor_.is_protecting() && info().sliding_window == 0) {
    // Nothing of the span will go, so it takes its exact room at once.
    cache.tail().expect_more(false);
    return cache.tail().reserve(cursor_.protect_until - cursor_.tokens_seen);
  }
  if (presses(intake)) seal_leading_span();
  cache.tail().expect_more(!seals_after(intake));
  const bool is_context = intake.phase == Phase::context;
  if (presses(intake) && (!is_context || settings_.traits.schedule.context)) {
    const bool edits_earlier_spans = !is_context || settings_.traits.bounds_all_spans();
    cache.reopen(edits_earlier_spans ? Hold::pressed : Hold::open, intake.tokens);
  }
  cache.tail().reserve(intake.tokens);
}

Layer SessionLayer::open(Intake intake, const std::optional<Activations>& activations) {
  const PressTraits& traits = settings_.traits;
  const Coverage& tail = cache.tail().coverage();
  const bool shares_budget = intake.phase == Phase::context && traits.counts_one_span();
  auto parts = std::make_shared<const LayerParts>(
      LayerParts{.cache = &cache,
                 .state = &press_state,
                 .warnings = &remarks_.warnings,
                 .model = settings_.model.get(),
                 .rope = &rope(),
                 .index = index_,
                 .shape = shape(),
                 .next_position = cursor_.after(intake),
                 .share = shares_budget ? share_of_chunk(cursor_.announced, tail) : ChunkShare(),
                 .seed = settings_.options.seed,
                 .needs = traits.needs,
                 .is_chat = settings_.is_chat});
  if (!activations) return {std::move(parts), intake.phase, Activations()};
  Activations declared = as_declared(*activations, traits.needs);
  if (const auto& unpack = info().output_projection; unpack && traits.needs.output_projection) {
    const std::shared_ptr<const at::Tensor> unpacked = unpack();
    if (traits.schedule.decoding) output_projection_ = unpacked;
    declared.output_projection = *unpacked;
  }
  return {std::move(parts), intake.phase, std::move(declared)};
}

void SessionLayer::as_press(c10::function_ref<void()> work) {
  const size_t warnings_before = remarks_.warnings.size();
  try {
    work();
  } catch (const c10::Error& error) {
    const std::string_view reason = error.what_without_backtrace();
    fail<Error>("{} failed in layer {}: {}", settings_.press->press_name(), index_,
                reason.substr(0, reason.find('\n')));
  }
  remarks_.press_has_warned = remarks_.press_has_warned || remarks_.warnings.size() > warnings_before;
}

void SessionLayer::press(Intake intake, const Activations& activations) {
  if (!presses(intake)) return;
  // A step that passes the end of the leading span is cut there.
  const int64_t unprotected = cursor_.after(intake) - settings_.options.protected_tokens;
  const bool is_cut = unprotected < intake.tokens;
  if (is_cut) seal_leading_span(intake);
  Layer opened = open(intake, is_cut ? last_tokens(activations, unprotected) : activations);
  as_press([&] {
    settings_.press->observe(opened);
    if (intake.phase != Phase::context || settings_.traits.schedule.context) settings_.press->after_attention(opened);
  });
}

void SessionLayer::after_press(Intake intake, const Activations& activations) {
  const std::optional<Needs>& record = settings_.options.record;
  const bool is_context = intake.phase == Phase::context;
  if (record && cursor_.tokens_seen == 0) recorded = recording_of(activations, *record);
  if (presses(intake)) {
    // Memory must be back before the next layer of a long context takes its own.
    if (is_context) cache.tail().settle();
    cache.refreeze();
  }
  const bool press_still_to_come =
      is_context && !cursor_.is_protecting() && (settings_.traits.schedule.whole_context || record);
  if (is_pressed() && press_still_to_come) return;
  const std::optional<RoundingRun> run = due_run(intake);
  if (run) cache.tail().settle();
  // Trimming would have to wait for an edit that is pending, so Step::finish() does it then.
  if (cache.tail().pending().empty()) trim_to_window(intake);
  if (run) cache.round(*run);
}

void SessionLayer::trim_to_window(Intake intake) {
  const int64_t next_position = cursor_.after(intake);
  const int64_t first_waiting = next_position - (is_pressed() ? std::ssize(cursor_.waiting) : 0);
  const int64_t first_visible = std::min(info().first_visible(next_position), first_waiting);
  if (first_visible == 0) return;
  const auto protects_expired = [&](const SealedPart& part) {
    return part.hold == Hold::fixed && part.rows.coverage().first < first_visible;
  };
  if (!settings_.has_full_layers && index_ == 0 && std::ranges::any_of(cache.sealed(), protects_expired)) {
    remarks_.warn(
        "protected text, such as a system prompt, has left the model's sliding window, so the model no longer sees it");
  }
  cache.drop_sealed_before(first_visible);
  CachePart& tail = cache.tail();
  if (tail.coverage().first >= first_visible) return;

  const bool may_have_gaps = tail.coverage().unbroken_tail < next_position - first_visible;
  // Exact sinks lie apart from the newest entries, so no count finds them.
  const bool drops_sink = first_visible <= exact_sinks && !cache.rounded().empty();
  if (may_have_gaps && (intake.phase != Phase::generated || next_position % exact_trim_interval == 0 || drops_sink)) {
    tail.drop_before(first_visible);
  } else {
    tail.keep_newest(next_position - first_visible);
  }
}

void SessionLayer::seal(Hold hold) {
  if (hold == Hold::pressed || (hold == Hold::open && settings_.press)) seal_leading_span();
  cache.raise_holds(std::min(hold, Hold::pressed));
  cache.seal(hold);
}

void SessionLayer::seal_leading_span(Intake intake) {
  const int64_t end = std::min(settings_.options.protected_tokens, cursor_.after(intake));
  // A session without a press may have such a part, and so may an older saved cache.
  const auto leads = [&](const SealedPart& part) {
    return part.hold == Hold::open && part.rows.coverage().first < end;
  };
  if (std::ranges::any_of(cache.sealed(), leads)) cache.reopen(Hold::open, 0);
  CachePart& tail = cache.tail();
  if (tail.coverage().tokens == 0 || tail.coverage().first >= end) return;
  if (tail.coverage().end <= end) return cache.seal(Hold::fixed);
  cache.add_sealed(tail.split_front(end), Hold::fixed);
}

void SessionLayer::turn_keys(const Rope& to) {
  for (CachePart* const part : cache.parts()) {
    at::Tensor positions = part->packed(CachePart::positions);
    if (const size_t offsets = part->find_column(rope_offset_column)) positions = positions + part->packed(offsets);
    const std::vector<int64_t> lengths = part->lengths();
    const at::Tensor keys = part->decode(CachePart::keys, part->packed(CachePart::keys), lengths);
    part->write_packed(CachePart::keys,
                       part->encode(CachePart::keys, to.shift(rope().shift(keys, -positions), positions), lengths));
  }
  cache.set_progress({.until = cache.progress().until});  // Later keys get a calibration of their own.
}

}  // namespace kvpress::detail
