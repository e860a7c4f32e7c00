// Preloaded, it makes `new[]` throw during one call, and catches that as a C++ host would.
#include <array>
#include <cstddef>
#include <new>

namespace {

bool failing = false;

/// As large as a `llama_batch`.
using Batch = std::array<void*, 7>;

}  // namespace

void* operator new[](std::size_t bytes) {  // NOLINT(misc-new-delete-overloads)
  if (failing) throw std::bad_alloc();
  return operator new(bytes);
}

/// Returns 99 if the call threw.
extern "C" int call_with_failing_new(int (*decode)(void*, Batch), void* context, Batch batch) {
  failing = true;
  int status = 99;
  try {
    status = decode(context, batch);
  } catch (const std::bad_alloc&) {  // NOLINT(bugprone-empty-catch)
  }
  failing = false;
  return status;
}
