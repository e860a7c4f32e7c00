#include "allocation_hooks.h"

#include <algorithm>
#include <cstddef>
#include <cstdlib>
#include <new>

#ifndef TIGHTKV_KEEP_OPERATOR_NEW
namespace {

void* allocate(std::size_t bytes, std::size_t alignment) noexcept {
  const std::int64_t number = ++tightkv::test::allocations;
  if (number == tightkv::test::failing_allocation || number >= tightkv::test::exhausted_from) {
    return nullptr;
  }
  alignment = std::max(alignment, alignof(std::max_align_t));
#ifdef _WIN32
  void* memory = _aligned_malloc(std::max<std::size_t>(bytes, 1), alignment);
  if (memory == nullptr) return nullptr;
#else
  void* memory = nullptr;
  if (posix_memalign(&memory, alignment, bytes) != 0) return nullptr;
#endif
  ++tightkv::test::live_allocations;
  return memory;
}

void release(void* memory) noexcept {
  if (memory != nullptr) --tightkv::test::live_allocations;
#ifdef _WIN32
  _aligned_free(memory);
#else
  std::free(memory);
#endif
}

void* checked(void* memory) {
  if (memory == nullptr) throw std::bad_alloc();
  return memory;
}

}  // namespace

void* operator new(std::size_t bytes) { return checked(allocate(bytes, 1)); }
void* operator new(std::size_t bytes, const std::nothrow_t&) noexcept { return allocate(bytes, 1); }
void* operator new(std::size_t bytes, std::align_val_t alignment) {
  return checked(allocate(bytes, static_cast<std::size_t>(alignment)));
}
void* operator new(std::size_t bytes, std::align_val_t alignment, const std::nothrow_t&) noexcept {
  return allocate(bytes, static_cast<std::size_t>(alignment));
}
void operator delete(void* memory) noexcept { release(memory); }
void operator delete(void* memory, std::size_t) noexcept { release(memory); }
void operator delete(void* memory, std::align_val_t) noexcept { release(memory); }
void operator delete(void* memory, std::size_t, std::align_val_t) noexcept { release(memory); }
#endif
