#include "cuda_on_host/context.hpp"

#include <sanitizer/common_interface_defs.h>
#include <ucontext.h>

#include <utility>

namespace kvpress::emulator {

#ifdef KVPRESS_QUICK_SWITCH

Context context_for(void (*body)(), std::span<std::byte> stack) {
  // A function expects a return address on the stack.
  return {.registers = {reinterpret_cast<void*>(body), stack.last(sizeof(void*)).data()}};
}

#else

namespace {

// AddressSanitizer must be told of each change of stack.
#ifdef __SANITIZE_ADDRESS__
Context* last_left = nullptr;

void announce_switch(Context& from, const Context& to) {
  last_left = &from;
  __sanitizer_start_switch_fiber(nullptr, to.stack, to.stack_bytes);
}
void confirm_switch() { __sanitizer_finish_switch_fiber(nullptr, &last_left->stack, &last_left->stack_bytes); }
#else
void announce_switch(Context& /*from*/, const Context& /*to*/) {}
void confirm_switch() {}
#endif

void (*starting)() = nullptr;

void begin() {
  confirm_switch();
  starting();
}

/// It never returns, so the sanitizer must not mark its frame.
[[gnu::no_sanitize_address]] void start(Context& context) {
  static ucontext_t first_step;
  starting = std::exchange(context.body, nullptr);
  getcontext(&first_step);
  first_step.uc_stack = {const_cast<void*>(context.stack), 0, context.stack_bytes};
  makecontext(&first_step, begin, 0);
  setcontext(&first_step);
}

/// The compiler's own jumps, because swapcontext makes a system call each time, and the sanitizer's longjmp wipes what
/// it knows of a stack. They may not share a function.
[[gnu::noinline, gnu::no_sanitize_address]] void enter(Context& to) {
  if (to.body != nullptr) start(to);
  __builtin_longjmp(to.registers, 1);
}

}  // namespace

Context context_for(void (*body)(), std::span<std::byte> stack) {
  return {.body = body, .stack = stack.data(), .stack_bytes = stack.size()};
}

[[gnu::noinline, gnu::no_sanitize_address]] void switch_to(Context& from, Context& to) {
  announce_switch(from, to);
  if (__builtin_setjmp(from.registers) == 0) enter(to);
  confirm_switch();
}

#endif

}  // namespace kvpress::emulator
