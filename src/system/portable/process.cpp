// The C++ standard library alone cannot ask for huge pages, give back part of a slab, or notice a
// fork().
#include "system/process.h"

#include <cstdlib>
#include <cstring>
#include <new>

namespace tightkv::detail::system {
namespace {

constexpr std::align_val_t kAlignment{4096};

}  // namespace

void* map(std::size_t bytes, bool /*huge_pages*/) {
  return ::operator new(bytes, kAlignment, std::nothrow);
}

void unmap(void* memory, std::size_t /*bytes*/) { ::operator delete(memory, kAlignment); }

void discard(void* /*memory*/, std::size_t /*bytes*/) {}
void trim_malloc() {}
void zero(void* memory, std::size_t bytes) { std::memset(memory, 0, bytes); }
void prefer_huge_pages(void* /*memory*/, std::size_t /*bytes*/, bool /*huge_pages*/) {}

void* publish(const char* /*name*/, std::size_t /*bytes*/) { return nullptr; }
void* publish_to_group(const char* /*name*/, std::size_t /*bytes*/) { return nullptr; }

long process_id() { return 0; }
void call_before_ending(void (*call)()) { std::atexit(call); }

std::optional<std::size_t> address_space_limit() { return std::nullopt; }

bool forked() { return false; }
bool loaded_after_fork() { return false; }

bool has_arm_dot_products() { return false; }
bool has_arm_matrix_products() { return false; }

}  // namespace tightkv::detail::system
