#include "pretend_gpu/device/memory.hpp"

#include <c10/core/CPUAllocator.h>
#include <sys/mman.h>
#include <unistd.h>

#include <bit>
#include <csignal>
#include <cstring>
#include <unordered_map>

#include "pretend_gpu/device/graphs.hpp"
#include "pretend_gpu/device/state.hpp"

namespace kvpress::pretend_gpu {
namespace {

constexpr size_t bytes_per_device = size_t{32} << 30;  // Only pages that are used take memory.
constexpr size_t alignment = 512;                      // As in LibTorch's CUDA allocator
constexpr int64_t launches_between_unmaps = 256;

/// Rounds up by at most an eighth, so that a freed block fits later requests.
size_t block_size(size_t bytes) {
  const size_t step = std::max(alignment, std::bit_floor(bytes) / 8);
  return (bytes + step - 1) / step * step;
}

/// All devices' memory, one device after another.
class Memory final : public c10::Allocator {
 public:
  static Memory& get() {
    static Memory& instance = *new Memory;  // Never destroyed, as static tensors are freed after everything else.
    return instance;
  }

  c10::DataPtr allocate(size_t bytes) override {
    const c10::Device device(c10::kCUDA, current_device());
    if (bytes == 0) return {nullptr, device};
    refuse_in_capture("an allocation");  // LibTorch would allow it, but a step has its workspace.
    const auto lock = exclusive();
    char* const block = take_block(block_size(bytes));
    std::memset(host_address(block), 0xFF, block_size(bytes));
    note_allocation(static_cast<int64_t>(bytes));
    return {block, block, [](void* address) { get().release(static_cast<char*>(address)); }, device};
  }

  void copy_data(void* to, const void* from, size_t bytes) const override {
    std::memcpy(host_address(to), host_address(from), bytes);
  }

  int64_t free_bytes() const { return static_cast<int64_t>(bytes_per_device - heaps_[current_device()].live_bytes); }

  void* host_address(const void* address) const { return host_view_ + (static_cast<const char*>(address) - guarded_); }

  void protect_current(int protection) const {
    mprotect(guarded_ + current_device() * bytes_per_device, heaps_[current_device()].top, protection);
  }

  /// mprotect() walks every page that a kernel ever touched. Unmapping them keeps their contents, and shortens the
  /// walk.
  void unmap_now_and_then() {
    if (++launches_ % launches_between_unmaps != 0) return;
    madvise(guarded_ + current_device() * bytes_per_device, heaps_[current_device()].top, MADV_DONTNEED);
  }

 private:
  struct Heap {
    size_t top = 0;
    size_t live_bytes = 0;
    std::unordered_map<size_t, std::vector<char*>> freed;  ///< By size
  };

  Memory() : heaps_(device_count()) {
    const size_t bytes = heaps_.size() * bytes_per_device;
    const int file = memfd_create("pretend-gpu", MFD_CLOEXEC);
    TORCH_CHECK(file >= 0 && ftruncate(file, static_cast<off_t>(bytes)) == 0, "pretend GPU: ", std::strerror(errno));
    guarded_ = static_cast<char*>(mmap(nullptr, bytes, PROT_NONE, MAP_SHARED, file, 0));
    host_view_ = static_cast<char*>(mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0));
    TORCH_CHECK(guarded_ != MAP_FAILED && host_view_ != MAP_FAILED, "pretend GPU: ", std::strerror(errno));
    close(file);
  }

  char* take_block(size_t size) {
    Heap& heap = heaps_[current_device()];
    std::vector<char*>& freed = heap.freed[size];
    if (freed.empty()) {
      TORCH_CHECK_WITH(OutOfMemoryError, size <= bytes_per_device - heap.top, "pretend GPU: out of memory");
      freed.push_back(guarded_ + current_device() * bytes_per_device + heap.top);
      sizes_[freed.back()] = size;
      heap.top += size;
    }
    char* const block = freed.back();
    freed.pop_back();
    heap.live_bytes += size;
    return block;
  }

  void release(char* block) {
    const auto lock = exclusive();
    Heap& heap = heaps_[(block - guarded_) / bytes_per_device];
    heap.live_bytes -= sizes_.at(block);
    heap.freed[sizes_.at(block)].push_back(block);
  }

  friend void explain_fault(int, siginfo_t*, void*);

  int64_t launches_ = 0;
  char* guarded_;
  char* host_view_;
  std::vector<Heap> heaps_;
  std::unordered_map<char*, size_t> sizes_;
};

/// Ordinary memory, which a tensor's storage tells from the rest by this allocator.
struct PinnedMemory final : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override { return c10::GetCPUAllocator()->allocate(bytes); }
  void copy_data(void* to, const void* from, size_t bytes) const override { default_copy_data(to, from, bytes); }
};

/// Runs once. The access is then tried again, and ends the process as usual.
void explain_fault(int /*signal*/, siginfo_t* fault, void* /*context*/) {
  const Memory& memory = Memory::get();
  const auto offset = reinterpret_cast<uintptr_t>(fault->si_addr) - reinterpret_cast<uintptr_t>(memory.guarded_);
  if (offset >= memory.heaps_.size() * bytes_per_device) return;
  constexpr std::string_view message = "pretend GPU: the host, or another device's kernel, touched device memory\n";
  [[maybe_unused]] const ssize_t written = write(STDERR_FILENO, message.data(), message.size());
}

[[maybe_unused]] const bool explains_faults = [] {
  Memory::get();
  struct sigaction action{};
  action.sa_sigaction = explain_fault;
  action.sa_flags = SA_SIGINFO | SA_RESETHAND;
  return sigaction(SIGSEGV, &action, nullptr) == 0;
}();

}  // namespace

c10::Allocator& allocator() { return Memory::get(); }

c10::Allocator& pinned_allocator() {
  static PinnedMemory instance;
  return instance;
}

int64_t free_bytes() {
  const auto lock = exclusive();
  return Memory::get().free_bytes();
}

void* host_address(const void* device_address) {
  return device_address != nullptr ? Memory::get().host_address(device_address) : nullptr;
}

KernelAccess::KernelAccess() { Memory::get().protect_current(PROT_READ | PROT_WRITE); }
KernelAccess::~KernelAccess() {
  Memory::get().protect_current(PROT_NONE);
  Memory::get().unmap_now_and_then();
}

}  // namespace kvpress::pretend_gpu
