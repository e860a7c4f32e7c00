#include "c_api/guard.h"

#include <array>
#include <cstdio>
#include <new>
#include <stdexcept>
#include <system_error>

#include "tightkv/errors.h"

namespace tightkv::detail {
namespace {

// Of fixed size, so that a want of memory can be reported too.
thread_local std::array<char, 1024> last_error{};

tkv_status fail(tkv_status status, const char* text) noexcept {
  std::snprintf(last_error.data(), last_error.size(), "%s", text);
  return status;
}

}  // namespace

tkv_status report_current_exception() noexcept {
  constexpr const char* kNoMemory = "out of memory; free a sequence, or pass fewer tokens";
  try {
    throw;
  } catch (const CacheFull& error) {
    return fail(TKV_CACHE_FULL, error.what());
  } catch (const SnapshotError& error) {
    return fail(TKV_BAD_SNAPSHOT, error.what());
  } catch (const std::invalid_argument& error) {
    return fail(TKV_INVALID_ARGUMENT, error.what());
  } catch (const std::bad_alloc&) {
    return fail(TKV_OUT_OF_MEMORY, kNoMemory);
  } catch (const std::length_error&) {
    return fail(TKV_OUT_OF_MEMORY, kNoMemory);
  } catch (const std::system_error& error) {
    return fail(TKV_SYSTEM_ERROR, error.what());
  } catch (const std::exception& error) {
    return fail(TKV_INTERNAL_ERROR, error.what());
  } catch (...) {
    return fail(TKV_INTERNAL_ERROR, "a callback threw something that is not a std::exception");
  }
}

}  // namespace tightkv::detail

const char* tkv_last_error() { return tightkv::detail::last_error.data(); }
