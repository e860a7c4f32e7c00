// For Linux, Android, Apple's systems and their kin.
#include "system/process.h"

#include <fcntl.h>
#include <pthread.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <cstdint>
#include <cstdio>
#include <cstring>

#include "common/arithmetic.h"

// The tests compile this file for Darwin on Linux, against calls that behave as they do there.
#if defined(__APPLE__) || defined(TIGHTKV_AS_DARWIN)
#define TIGHTKV_DARWIN
#include <sys/sysctl.h>
#elif defined(__aarch64__) && defined(__linux__)
#define TIGHTKV_ARM_LINUX
#include <asm/hwcap.h>
#include <sys/auxv.h>
#endif

namespace tightkv::detail::system {
namespace {

std::atomic<bool> in_forked_child{false};

[[maybe_unused]] const int fork_handler =
    pthread_atfork(nullptr, nullptr, [] { in_forked_child = true; });

std::size_t distance_to_multiple(const void* memory, std::size_t alignment) {
  const auto address = reinterpret_cast<std::uintptr_t>(memory);
  return round_up(address, alignment) - address;
}

#ifdef TIGHTKV_DARWIN
bool has_feature(const char* name) {
  int value = 0;
  std::size_t size = sizeof(value);
  return sysctlbyname(name, &value, &size, nullptr, 0) == 0 && value != 0;
}
#endif

/// Linux marks a process from its fork() to its exec(). Other systems have no such file.
bool forked_without_exec() {
  constexpr unsigned kForkedWithoutExec = 0x40;
  const int file = open("/proc/self/stat", O_RDONLY | O_CLOEXEC);
  if (file < 0) return false;
  std::array<char, 256> line{};
  const bool was_read = read(file, line.data(), line.size() - 1) > 0;
  close(file);
  const char* after_name = std::strrchr(line.data(), ')');
  unsigned flags = 0;
  return was_read && after_name != nullptr &&
         std::sscanf(after_name, ") %*c %*d %*d %*d %*d %*d %u", &flags) == 1 &&
         (flags & kForkedWithoutExec) != 0;
}

}  // namespace

void* map(std::size_t bytes, [[maybe_unused]] bool huge_pages) {
  void* mapped = mmap(nullptr, bytes + kHugePageBytes, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapped == MAP_FAILED) return nullptr;
  const std::size_t before = distance_to_multiple(mapped, kHugePageBytes);
  std::byte* aligned = static_cast<std::byte*>(mapped) + before;
  if (before != 0) munmap(mapped, before);
  munmap(aligned + bytes, kHugePageBytes - before);
#ifdef MADV_HUGEPAGE
  if (huge_pages) madvise(aligned, bytes, MADV_HUGEPAGE);
#endif
  return aligned;
}

void unmap(void* memory, std::size_t bytes) { munmap(memory, bytes); }

void discard(void* memory, std::size_t bytes) {
  static const auto page_bytes = static_cast<std::size_t>(sysconf(_SC_PAGESIZE));
  const std::size_t before = distance_to_multiple(memory, page_bytes);
  if (bytes < before + page_bytes) return;
  void* pages = static_cast<std::byte*>(memory) + before;
  bytes = (bytes - before) / page_bytes * page_bytes;
#ifdef TIGHTKV_DARWIN
  // There MADV_DONTNEED is only a hint. If this fails, the old pages stay.
  static_cast<void>(
      mmap(pages, bytes, PROT_READ | PROT_WRITE, MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
#else
  madvise(pages, bytes, MADV_DONTNEED);
#endif
}

std::optional<std::size_t> address_space_limit() {
  rlimit limit{};
  if (getrlimit(RLIMIT_AS, &limit) != 0 || limit.rlim_cur == RLIM_INFINITY) return std::nullopt;
  return limit.rlim_cur;
}

bool forked() { return in_forked_child.load(std::memory_order_relaxed); }

bool loaded_after_fork() {
  static const bool answer = forked_without_exec();
  return answer;
}

bool has_arm_dot_products() {
#if defined(TIGHTKV_DARWIN)
  return has_feature("hw.optional.arm.FEAT_DotProd");
#elif defined(TIGHTKV_ARM_LINUX)
  return (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0;
#else
  return false;
#endif
}

bool has_arm_matrix_products() {
#if defined(TIGHTKV_DARWIN)
  return has_arm_dot_products() && has_feature("hw.optional.arm.FEAT_I8MM") &&
         has_feature("hw.optional.arm.FEAT_BF16");
#elif defined(TIGHTKV_ARM_LINUX)
  // HWCAP2_I8MM and HWCAP2_BF16, which the headers of systems before 2020 lack.
  constexpr unsigned long kBoth = 1UL << 13 | 1UL << 14;
  return has_arm_dot_products() && (getauxval(AT_HWCAP2) & kBoth) == kBoth;
#else
  return false;
#endif
}

}  // namespace tightkv::detail::system
