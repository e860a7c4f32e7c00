// Preloaded, it makes one allocation of one library's code fail.
#include <stdatomic.h>
#include <stddef.h>
#include <stdint.h>

// NOLINTBEGIN(bugprone-reserved-identifier)
void* __libc_malloc(size_t bytes);
void* __libc_memalign(size_t alignment, size_t bytes);
// NOLINTEND(bugprone-reserved-identifier)

static uintptr_t code_begin, code_end;
static atomic_long countdown;

/// Returns what was left of the last countdown, which is 0 or less if an allocation failed.
long fail_allocation(uintptr_t begin, uintptr_t end, long number) {
  code_begin = begin;
  code_end = end;
  return atomic_exchange(&countdown, number);
}

static int fails(void* caller) {
  return (uintptr_t)caller >= code_begin && (uintptr_t)caller < code_end && --countdown == 0;
}

void* malloc(size_t bytes) {
  return fails(__builtin_return_address(0)) ? NULL : __libc_malloc(bytes);
}

void* aligned_alloc(size_t alignment, size_t bytes) {
  return fails(__builtin_return_address(0)) ? NULL : __libc_memalign(alignment, bytes);
}
