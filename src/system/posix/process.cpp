// For Linux, Android, Apple's systems and their kin.
#include "system/process.h"

#include <fcntl.h>
#include <pthread.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>
#ifdef __linux__
#include <sys/syscall.h>
#endif
#ifdef __GLIBC__
#include <malloc.h>
#endif
#if defined(__linux__) && !defined(__ANDROID__)  // Android kills a process that asks for it.
#define TIGHTKV_SHARED_SEGMENTS
#include <sys/shm.h>
#endif

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdint>
#include <cstdio>
#include <cstring>
#include <span>
#include <string_view>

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

std::size_t page_bytes() {
  static const auto bytes = static_cast<std::size_t>(sysconf(_SC_PAGESIZE));
  return bytes;
}

std::span<std::byte> whole_pages(void* memory, std::size_t bytes, std::size_t page) {
  const std::size_t before = distance_to_multiple(memory, page);
  if (bytes < before + page) return {};
  return {static_cast<std::byte*>(memory) + before, (bytes - before) / page * page};
}

/// Returns whether there were pages, which now read as zeros.
bool give_back(std::span<std::byte> pages) {
  if (pages.empty()) return false;
#ifdef TIGHTKV_DARWIN
  // There MADV_DONTNEED is only a hint. If this fails, the old pages stay.
  return mmap(pages.data(), pages.size(), PROT_READ | PROT_WRITE,
              MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) != MAP_FAILED;
#else
  return madvise(pages.data(), pages.size(), MADV_DONTNEED) == 0;
#endif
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

void* map(std::size_t bytes, bool huge_pages) {
  void* mapped = mmap(nullptr, bytes + kHugePageBytes, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapped == MAP_FAILED) return nullptr;
  const std::size_t before = distance_to_multiple(mapped, kHugePageBytes);
  std::byte* aligned = static_cast<std::byte*>(mapped) + before;
  if (before != 0) munmap(mapped, before);
  munmap(aligned + bytes, kHugePageBytes - before);
  if (huge_pages) prefer_huge_pages(aligned, bytes, true);
  return aligned;
}

void unmap(void* memory, std::size_t bytes) { munmap(memory, bytes); }

void discard(void* memory, std::size_t bytes) {
  give_back(whole_pages(memory, bytes, page_bytes()));
}

void trim_malloc() {
#ifdef __GLIBC__  // Others do it by themselves.
  malloc_trim(0);
#endif
}

void zero(void* memory, std::size_t bytes) {
  auto* start = static_cast<std::byte*>(memory);
  const std::span<std::byte> pages = whole_pages(memory, bytes, page_bytes());
  // Locked pages cannot be given back.
  if (!give_back(pages)) return std::fill(start, start + bytes, std::byte{});
  std::fill(start, pages.data(), std::byte{});
  std::fill(pages.data() + pages.size(), start + bytes, std::byte{});
}

void prefer_huge_pages([[maybe_unused]] void* memory, [[maybe_unused]] std::size_t bytes,
                       [[maybe_unused]] bool huge_pages) {
#ifdef MADV_HUGEPAGE
  const std::span<std::byte> pages = whole_pages(memory, bytes, kHugePageBytes);
  if (!pages.empty())
    madvise(pages.data(), pages.size(), huge_pages ? MADV_HUGEPAGE : MADV_NOHUGEPAGE);
#endif
}

void* publish([[maybe_unused]] const char* name, [[maybe_unused]] std::size_t bytes) {
#if defined(__linux__) && defined(SYS_memfd_create)
  // Others open it through /proc, so the descriptor stays open.
  constexpr unsigned kCloseOnExec = 1;
  const auto file = static_cast<int>(syscall(SYS_memfd_create, name, kCloseOnExec));
  if (file < 0) return nullptr;
  if (ftruncate(file, static_cast<off_t>(bytes)) == 0) {
    void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    if (memory != MAP_FAILED) return memory;
  }
  close(file);
#endif
  return nullptr;
}

void* publish_to_group([[maybe_unused]] const char* name, [[maybe_unused]] std::size_t bytes) {
#ifdef TIGHTKV_SHARED_SEGMENTS
  // A segment has no name, so it starts with one. Once removed, it lasts while it is attached, and
  // Linux still lets others attach it.
  constexpr std::size_t kNameBytes = 32;
  const int segment = shmget(IPC_PRIVATE, kNameBytes + bytes, 0640);
  if (segment < 0) return nullptr;
  auto* memory = static_cast<char*>(shmat(segment, nullptr, 0));
  shmctl(segment, IPC_RMID, nullptr);
  if (reinterpret_cast<std::intptr_t>(memory) == -1) return nullptr;
  std::string_view(name).copy(memory, kNameBytes - 1);
  return memory + kNameBytes;
#else
  return nullptr;
#endif
}

long process_id() { return getpid(); }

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
