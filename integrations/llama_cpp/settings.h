#pragma once

#include <string>

#include "cells/layer_pools.h"

namespace tightkv::llama {

/// From TIGHTKV_FORMAT, TIGHTKV_VALUE_FORMAT, TIGHTKV_RECENT and TIGHTKV_SKIP_VALUES. Throws
/// Unservable.
PageSettings settings_from_environment();

/// "int8", or "int8, with values in int4".
std::string describe(const PageSettings& settings);

}  // namespace tightkv::llama
