#pragma once

#include <cstddef>
#include <span>

// The quick switch names every register that the compiler may use, and tells a sanitizer nothing.
#if defined(__x86_64__) && !defined(__AVX512F__) && !defined(__APX_F__) && !defined(__SANITIZE_ADDRESS__)
#define KVPRESS_QUICK_SWITCH
#endif

namespace kvpress::emulator {

/// Where a fiber, or their scheduler, goes on.
struct Context {
  void* registers[5] = {};   ///< As many as __builtin_setjmp takes
  void (*body)() = nullptr;  ///< If set, it has yet to run.
  const void* stack = nullptr;
  size_t stack_bytes = 0;
};

/// One that will call `body`, which never returns. The stack must be aligned to 16 bytes at both ends.
Context context_for(void (*body)(), std::span<std::byte> stack);

#ifdef KVPRESS_QUICK_SWITCH
/// Returns when another switches back. Inlined, because the processor would mispredict every return after a switch.
[[gnu::always_inline]] inline void switch_to(Context& from, Context& to) {
  void** saved = from.registers;
  void** restored = to.registers;
  asm volatile(
      "leaq 1f(%%rip), %%rax\n"
      "movq %%rax, (%0)\n"
      "movq %%rsp, 8(%0)\n"
      "movq %%rbp, 16(%0)\n"
      "movq 8(%1), %%rsp\n"
      "movq 16(%1), %%rbp\n"
      "jmp *(%1)\n"
      "1:"
      : "+D"(saved), "+S"(restored)
      :
      : "rax", "rbx", "rcx", "rdx", "r8", "r9", "r10", "r11", "r12", "r13", "r14", "r15", "xmm0", "xmm1", "xmm2",
        "xmm3", "xmm4", "xmm5", "xmm6", "xmm7", "xmm8", "xmm9", "xmm10", "xmm11", "xmm12", "xmm13", "xmm14", "xmm15",
        "cc", "memory");
}
#else
/// Returns when another switches back.
void switch_to(Context& from, Context& to);
#endif

}  // namespace kvpress::emulator
