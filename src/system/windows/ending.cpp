// Windows kills a process's other threads before it runs a DLL's own exit handlers and destructors.
#include "system/process.h"
#include "system/windows/calls.h"

namespace tightkv::detail::system {
namespace {

void (*last_call)() = nullptr;

template <class Function>
Function* loaded_function(const wchar_t* library, const char* name) {
  HMODULE module = GetModuleHandleW(library);
  void* found = module != nullptr ? reinterpret_cast<void*>(GetProcAddress(module, name)) : nullptr;
  return reinterpret_cast<Function*>(found);
}

// It is documented, but in no import library.
auto* const is_shutting_down =
    loaded_function<BOOLEAN NTAPI()>(L"ntdll.dll", "RtlDllShutdownInProgress");

void call_while_threads_live() {
  if (!forked()) last_call();
}

BOOL WINAPI call_and_pass_on(DWORD /*event*/) {
  call_while_threads_live();
  return FALSE;
}

}  // namespace

bool forked() { return is_shutting_down != nullptr && is_shutting_down() != 0; }

void call_before_ending(void (*call)()) {
  last_call = call;
  // exit() first runs the handlers of the program's own C runtime, which may be either of these.
  using Register = int(void (*)());
  for (Register* at_exit : {loaded_function<Register>(L"ucrtbase.dll", "_crt_atexit"),
                            loaded_function<Register>(L"msvcrt.dll", "atexit")}) {
    if (at_exit != nullptr) at_exit(call_while_threads_live);
  }
  SetConsoleCtrlHandler(call_and_pass_on, TRUE);
}

}  // namespace tightkv::detail::system
