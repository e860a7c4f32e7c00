// What the library says about itself. The names of instruction sets are string literals.
#include "c_api/arguments.h"
#include "c_api/guard.h"
#include "tightkv/isa.h"

using tightkv::detail::guard;
using tightkv::detail::required;

const char* tkv_version() { return TIGHTKV_VERSION; }

tkv_status tkv_isa(const char** name) {
  return guard([&] { required("name", name) = tightkv::isa().data(); });
}

const char* tkv_supported_isa(size_t index) {
  const char* name = nullptr;
  guard([&] {
    const std::vector<std::string_view> names = tightkv::supported_isas();
    if (index < names.size()) name = names[index].data();
  });
  return name;
}
