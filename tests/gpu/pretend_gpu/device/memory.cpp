#include "pretend_gpu/device/memory.hpp"

#include <c10/core/CPUAllocator.h>
#include <sys/mman.h>
#include <unistd.h>

#include <bit>
#include <csignal>
#include <cstring>
#include <vector>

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

/// Small, and different for each result of block_size().
size_t size_class(size_t size) { return size_t{8} * std::bit_width(size) + size / (std::bit_floor(size) / 8); }

/// All devices' memory, one device after another.
class Memory final : public c10::Allocator {
 public:
  static Memory& get() {
    static Memory& instance = *new Memory;  // Never destroyed, as static tensors are freed after everything else.
    return instance;
  }

  c10::DataPtr allocate(size_t bytes) override { return allocate(bytes, nullptr); }

  /// With a copy of the host's `contents`, unless that is null.
  c10::DataPtr allocate(size_t bytes, const void* contents) {
    const c10::Device device(c10::kCUDA, current_device());
    if (bytes == 0) return {nullptr, device};
    refuse_in_capture("an allocation");  // LibTorch would allow it, but a step has its workspace.
    const auto lock = exclusive();
    char* const block = take_block(block_size(bytes));
    const size_t copied = contents != nullptr ? bytes : 0;
    if (copied > 0) std::memcpy(host_address(block), contents, copied);
    std::memset(host_address(block + copied), 0xFF, block_size(bytes) - copied);
    note_allocation(static_cast<int64_t>(bytes));
    return {block, block, [](void* address) { get().release(static_cast<char*>(address)); }, device};
  }

  void copy_data(void* to, const void* from, size_t bytes) const override {
    std::memcpy(host_address(to), host_address(from), bytes);
  }

  int64_t free_bytes() const { return static_cast<int64_t>(bytes_per_device - heaps_[current_device()].live_bytes); }

  void* host_address(const void* address) const { return host_view_ + (static_cast<const char*>(address) - guarded_); }

  void open_current() {
    Heap& heap = heaps_[current_device()];
    if (heap.accesses++ == 0) mprotect(start_of_current(), heap.top, PROT_READ | PROT_WRITE);
  }

  void close_current() {
    Heap& heap = heaps_[current_device()];
    if (--heap.accesses > 0) return;
    mprotect(start_of_current(), heap.top, PROT_NONE);
    // mprotect() walks every page that a kernel ever touched. Unmapping keeps their contents, and shortens the walk.
    if (++launches_ % launches_between_unmaps == 0) madvise(start_of_current(), heap.top, MADV_DONTNEED);
  }

 private:
  struct Heap {
    size_t top = 0;
    size_t live_bytes = 0;
    int accesses = 0;           ///< Living KernelAccesses
    std::vector<size_t> sizes;  ///< Of the block that starts at each multiple of the alignment
    std::vector<std::vector<char*>> freed{size_class(bytes_per_device) + 1};  ///< By size_class()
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

  char* start_of_current() const { return guarded_ + current_device() * bytes_per_device; }

  char* take_block(size_t size) {
    Heap& heap = heaps_[current_device()];
    TORCH_CHECK_WITH(OutOfMemoryError, size <= bytes_per_device, "pretend GPU: out of memory");
    std::vector<char*>& freed = heap.freed[size_class(size)];
    if (freed.empty()) {
      TORCH_CHECK_WITH(OutOfMemoryError, size <= bytes_per_device - heap.top, "pretend GPU: out of memory");
      freed.push_back(start_of_current() + heap.top);
      heap.sizes.resize(heap.top / alignment);
      heap.sizes.push_back(size);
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
    const size_t size = heap.sizes[(block - guarded_) % bytes_per_device / alignment];
    heap.live_bytes -= size;
    heap.freed[size_class(size)].push_back(block);
  }

  friend void explain_fault(int, siginfo_t*, void*);

  int64_t launches_ = 0;
  char* guarded_;
  char* host_view_;
  std::vector<Heap> heaps_;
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

c10::DataPtr allocate_copy(const void* from, size_t bytes) { return Memory::get().allocate(bytes, from); }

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

KernelAccess::KernelAccess() { Memory::get().open_current(); }
KernelAccess::~KernelAccess() { Memory::get().close_current(); }

}  // namespace kvpress::pretend_gpu
