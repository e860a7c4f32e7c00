// A static program exports nothing to look up, so the linker finds ggml's functions.
#include <ggml-backend.h>
#include <ggml.h>

#include <string>
#include <string_view>

#include "host/functions.h"

namespace tightkv::llama::ggml {

void* find_symbol(const void* /*caller*/, const char* name) {
  const std::string_view wanted = name;
#define TIGHTKV_GGML(function, ...) \
  if (wanted == "ggml_" #function) return reinterpret_cast<void*>(&::ggml_##function);
#include "host/functions-inl.h"
#undef TIGHTKV_GGML
  throw UnknownHost(std::string("it has no ") + name);
}

}  // namespace tightkv::llama::ggml
