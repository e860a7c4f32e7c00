#include "system/environment.h"

#include <cstdlib>

namespace tightkv::detail::system {

std::string variable(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

std::filesystem::path home_folder() { return variable("HOME"); }

}  // namespace tightkv::detail::system
