#pragma once

#include <cstddef>
#include <cstdint>
#include <stdexcept>

#include "host/abi.h"

namespace tightkv::llama::ggml {

/// The program's ggml is not one that the plugin can work with. `what` says how it differs.
class UnknownHost : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// Throws UnknownHost. `caller` is an address in the host's code.
void* find_symbol(const void* caller, const char* name);

template <class Signature>
struct Function;

template <class Result, class... Arguments>
struct Function<Result(Arguments...)> {
  Function(const void* caller, const char* name)
      : call(reinterpret_cast<Result (*)(Arguments...)>(find_symbol(caller, name))) {}

  Result operator()(Arguments... arguments) const { return call(arguments...); }

  Result (*call)(Arguments...);
};

/// The public functions of ggml that the plugin calls, looked up in the running program.
struct Functions {
  explicit Functions(const void* address) : caller(address) {}

  const void* caller;

#define TIGHTKV_GGML(name, ...) \
  Function<__VA_ARGS__> name { caller, "ggml_" #name }
#include "host/functions-inl.h"
#undef TIGHTKV_GGML
};

}  // namespace tightkv::llama::ggml
