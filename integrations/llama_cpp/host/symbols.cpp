#include "common/errors.h"
#include "host/functions.h"
#include "system/libraries.h"

namespace tightkv::llama::ggml {

void* find_symbol(const void* caller, const char* name) {
  void* symbol = detail::system::function_seen_from(caller, name);
  if (symbol == nullptr) {
    throw UnknownHost(
        detail::message("it does not export ", name, ", so it is old or linked statically"));
  }
  return symbol;
}

}  // namespace tightkv::llama::ggml
