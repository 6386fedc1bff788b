#pragma once

#include <kvpress/press/scorer_press.hpp>

namespace kvpress {

/// One press for the context, and another while generating. Either may be none.
struct PrefillDecodingPress : Press<PrefillDecodingPress> {
  static constexpr std::string_view name = "prefill_decoding";
  static constexpr std::string_view summary = "one press for the context and another while generating";
  AnyPress prefilling_press;
  AnyPress decoding_press;

  explicit PrefillDecodingPress(AnyPress prefilling = {}, AnyPress decoding = {})
      : prefilling_press(std::move(prefilling)), decoding_press(std::move(decoding)) {}

  static void options(auto& self, auto&& option) {
    option("prefilling_press", self.prefilling_press, "acts on the context, and takes the caller's budget");
    option("decoding_press", self.decoding_press, "acts on the question and the answer");
  }

  void validate() const override {
    if (!prefilling_press && !decoding_press)
      refuse("it needs presses, as in prefill_decoding(snapkv, decoding(knorm))");
    if (prefilling_press && (prefilling_press->schedule().decoding || !prefilling_press->schedule().context)) {
      refuse("the first press must act on the context alone, but " + std::string(prefilling_press->press_name()) +
             " acts later");
    }
    if (decoding_press && !decoding_press->schedule().decoding) {
      refuse("the second press must act while decoding, but " + std::string(decoding_press->press_name()) +
             " does not");
    }
    if (decoding_press && decoding_press->press_name() == name)
      refuse("the second press's own first press would never act");
  }

  Schedule schedule() const override {
    Schedule both = prefilling_press ? prefilling_press->schedule() : Schedule{.context = false};
    both.decoding = static_cast<bool>(decoding_press);
    return both;
  }

  void set_budget(Budget wanted) override {
    AnyPress& first = prefilling_press ? prefilling_press : decoding_press;
    first = first.with(wanted);
  }

  void observe(Layer& layer) const override {
    if (prefilling_press && layer.phase() == Phase::context) prefilling_press->observe(layer);
    if (decoding_press) decoding_press->observe(layer);
  }

  void after_attention(Layer& layer) const override {
    (layer.phase() == Phase::context ? prefilling_press : decoding_press)->after_attention(layer);
  }

  const BatchedPress* batched() const override {
    return is_exactly<PrefillDecodingPress>() && decoding_press ? decoding_press->batched() : nullptr;
  }

  void after_context(Runner& runner) const override { prefilling_press->after_context(runner); }
};

}  // namespace kvpress
