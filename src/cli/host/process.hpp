#pragma once

#include <cstdint>

// Settings of the whole process, which are its owner's to make. Nothing in the library calls these.
namespace kvpress::detail {

/// Makes malloc keep the memory that prefill frees after each layer. Handing it back each time costs a tenth of the
/// prefill in page faults.
void tune_allocator();

/// Makes all later threads allocate from the main heap. The ends of their own could never be handed back, and
/// threads that come and go would each leave one behind.
void share_one_heap();
/// Hands free memory back, for a process that is about to wait.
void return_free_memory();

/// ATEN_CPU_CAPABILITY=avx2 keeps LibTorch from using AVX-512. This makes it hold for our kernels too.
void limit_instruction_sets();

/// Uses `threads` CPU threads, or for 0 an equal share of the usable cores among `processes`.
void set_threads(int threads, int64_t processes);

}  // namespace kvpress::detail
