#pragma once

#include <cstddef>
#include <cstring>
#include <memory>
#include <span>
#include <type_traits>

namespace tightkv::detail {

/// Temporary arrays from a per-thread stack, returned when the Scratch goes out of scope. The stack
/// keeps its memory between calls, so that a decode step allocates nothing. Only the innermost
/// Scratch of a thread may hand out arrays.
class Scratch {
 public:
  Scratch();
  ~Scratch();
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;

  /// Uninitialized, and aligned to 64 bytes.
  template <class T>
  T* take(std::size_t count) {
    static_assert(std::is_trivially_destructible_v<T>);
    return static_cast<T*>(take_bytes(sizeof(T[1]) * count));
  }

  template <class T>
  T* zeros(std::size_t count) {
    T* array = take<T>(count);
    std::memset(static_cast<void*>(array), 0, sizeof(T[1]) * count);
    return array;
  }

  template <class T>
  std::span<T> span(std::size_t count) {
    return {take<T>(count), count};
  }

 private:
  friend class ScratchReserve;
  struct Stack;

  static Stack& of_this_thread();

  void* take_bytes(std::size_t bytes);

  Stack* stack_;
  std::size_t chunk_;  // Where the top of the stack was on entry.
  std::size_t used_;
};

/// Memory set aside for work that must not fail when the system has none left.
class ScratchReserve {
 public:
  explicit ScratchReserve(std::size_t bytes);
  ~ScratchReserve();

  /// Calls `work`, whose Scratches on this thread take from the reserve.
  template <class Work>
  void lend_to(const Work& work) {
    struct Loan {
      ScratchReserve& reserve;
      ~Loan() { reserve.swap_with_thread(); }
    } const loan{*this};
    swap_with_thread();
    work();
  }

 private:
  void swap_with_thread();

  std::unique_ptr<Scratch::Stack> stack_;
};

}  // namespace tightkv::detail
