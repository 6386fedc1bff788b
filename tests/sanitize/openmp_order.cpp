// ThreadSanitizer cannot see into the OpenMP runtime. The linker routes kvpress's parallel regions through here, which
// tells it the only order that they promise: the threads start after the caller, and the caller goes on after them.
// NOLINTBEGIN(bugprone-reserved-identifier, readability-identifier-naming): the linker and the sanitizer fix the names.
extern "C" {

void __tsan_acquire(void* address);
void __tsan_release(void* address);
void __real_GOMP_parallel(void (*body)(void*), void* data, unsigned threads, unsigned flags);

void __wrap_GOMP_parallel(void (*body)(void*), void* data, unsigned threads, unsigned flags) {
  struct Region {
    void (*body)(void*);
    void* data;
    char started;
    char ended;
  } region{.body = body, .data = data};
  const auto in_each_thread = [](void* shared) {
    Region& own = *static_cast<Region*>(shared);
    __tsan_acquire(&own.started);
    own.body(own.data);
    __tsan_release(&own.ended);
  };
  __tsan_release(&region.started);
  __real_GOMP_parallel(in_each_thread, &region, threads, flags);
  __tsan_acquire(&region.ended);
}
}
// NOLINTEND(bugprone-reserved-identifier, readability-identifier-naming)
