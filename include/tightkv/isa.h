#pragma once

#include <string_view>
#include <vector>

#include "tightkv/export.h"

namespace tightkv {

/// The instruction set that new caches use: the one named by the environment variable TIGHTKV_ISA,
/// or else the fastest. Throws if the variable names one that this CPU cannot run.
TIGHTKV_API std::string_view isa();

/// The instruction sets that this CPU can run, fastest first and "scalar" last.
TIGHTKV_API std::vector<std::string_view> supported_isas();

}  // namespace tightkv
