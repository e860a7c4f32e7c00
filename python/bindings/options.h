#pragma once

#include <nanobind/nanobind.h>

#include "tightkv/options.h"

namespace tightkv::python {

/// From the arguments of Python's `Cache`, by name. Only types are checked here.
CacheOptions cache_options_of(const nanobind::dict& arguments);

}  // namespace tightkv::python
