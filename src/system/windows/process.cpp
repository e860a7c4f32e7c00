#include "system/process.h"

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstdio>
#include <span>

#include "common/arithmetic.h"
#include "system/windows/calls.h"

namespace tightkv::detail::system {
namespace {

constexpr std::size_t kPageBytes = 4096;

std::span<std::byte> pages_inside(void* memory, std::size_t bytes) {
  const auto address = reinterpret_cast<std::uintptr_t>(memory);
  const std::size_t before = round_up(address, kPageBytes) - address;
  if (bytes < before + kPageBytes) return {};
  return {static_cast<std::byte*>(memory) + before, (bytes - before) / kPageBytes * kPageBytes};
}

}  // namespace

/// All of it counts against the limit on commitments, but only touched pages take memory. Large
/// pages would need a privilege, and could not be given back in part.
void* map(std::size_t bytes, bool /*huge_pages*/) {
  return VirtualAlloc(nullptr, bytes, MEM_RESERVE | MEM_COMMIT, PAGE_READWRITE);
}

void unmap(void* memory, std::size_t /*bytes*/) { VirtualFree(memory, 0, MEM_RELEASE); }

void discard(void* memory, std::size_t bytes) {
  const std::span<std::byte> pages = pages_inside(memory, bytes);
  if (pages.empty()) return;
  VirtualAlloc(pages.data(), pages.size(), MEM_RESET, PAGE_READWRITE);
  VirtualUnlock(pages.data(), pages.size());  // Pages that are not locked leave the working set.
}

void zero(void* memory, std::size_t bytes) {
  auto* start = static_cast<std::byte*>(memory);
  const std::span<std::byte> pages = pages_inside(memory, bytes);
  if (pages.empty() || VirtualFree(pages.data(), pages.size(), MEM_DECOMMIT) == 0)
    return std::fill(start, start + bytes, std::byte{});
  // This fails only if another has just taken the last of the page file. Going on would crash.
  while (VirtualAlloc(pages.data(), pages.size(), MEM_COMMIT, PAGE_READWRITE) == nullptr) Sleep(10);
  std::fill(start, pages.data(), std::byte{});
  std::fill(pages.data() + pages.size(), start + bytes, std::byte{});
}

void trim_malloc() {}
void prefer_huge_pages(void* /*memory*/, std::size_t /*bytes*/, bool /*huge_pages*/) {}

std::optional<std::size_t> address_space_limit() { return std::nullopt; }

/// Others open the mapping "Local\NAME-PID", whose name lasts only while its handle stays open.
void* publish(const char* name, std::size_t bytes) {
  std::array<char, MAX_PATH> whole{};
  std::snprintf(whole.data(), whole.size(), "Local\\%s-%ld", name, process_id());
  HANDLE mapping = CreateFileMappingA(INVALID_HANDLE_VALUE, nullptr, PAGE_READWRITE, 0,
                                      static_cast<DWORD>(bytes), whole.data());
  if (mapping == nullptr) return nullptr;
  // One that exists is not ours, and may hold anything.
  void* memory = GetLastError() != ERROR_ALREADY_EXISTS
                     ? MapViewOfFile(mapping, FILE_MAP_WRITE, 0, 0, bytes)
                     : nullptr;
  if (memory == nullptr) CloseHandle(mapping);
  return memory;
}

void* publish_to_group(const char* /*name*/, std::size_t /*bytes*/) { return nullptr; }

long process_id() { return static_cast<long>(GetCurrentProcessId()); }

bool loaded_after_fork() { return false; }

bool has_arm_dot_products() { return false; }
bool has_arm_matrix_products() { return false; }

}  // namespace tightkv::detail::system
