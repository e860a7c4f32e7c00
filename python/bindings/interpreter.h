// Leaving and entering the interpreter.
//
// Once it is exiting, Python before 3.14 ends any other thread that asks for its lock, by unwinding
// the stack. That aborts the process at the first noexcept frame. Such a thread is put to sleep
// here instead, as later Pythons do themselves.
#pragma once

#include <nanobind/nanobind.h>

#include <chrono>
#include <exception>
#include <thread>

namespace tightkv::python {

namespace nb = nanobind;

/// Returns `call()`, which may ask for the interpreter's lock, as any Python code may.
template <class Call>
[[gnu::noinline]] auto surviving_exit(const Call& call) {
  struct Watch {
    bool returned = false;
    int exceptions = std::uncaught_exceptions();

    ~Watch() {
      while (!returned && std::uncaught_exceptions() == exceptions) {
        std::this_thread::sleep_for(std::chrono::hours(1));
      }
    }
  } watch;
  if constexpr (std::is_void_v<decltype(call())>) {
    call();
    watch.returned = true;
  } else {
    auto result = call();
    watch.returned = true;
    return result;
  }
}

class WithoutLock {
 public:
  WithoutLock() = default;
  WithoutLock(const WithoutLock&) = delete;
  WithoutLock& operator=(const WithoutLock&) = delete;
  ~WithoutLock() {
    surviving_exit([&] { PyEval_RestoreThread(thread_); });
  }

 private:
  PyThreadState* thread_ = PyEval_SaveThread();
};

using Unlocked = nb::call_guard<WithoutLock>;

template <class Call>
auto without_lock(const Call& call) {
  const WithoutLock unlocked;
  return call();
}

/// From a thread that does not hold the lock.
template <class Call>
auto with_lock(const Call& call) {
  struct Lock {
    PyGILState_STATE state = surviving_exit(PyGILState_Ensure);

    ~Lock() { PyGILState_Release(state); }
  } lock;
  return surviving_exit(call);
}

}  // namespace tightkv::python
