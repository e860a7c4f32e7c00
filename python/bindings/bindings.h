// The parts of `tightkv._core`. Bindings only translate; the C++ library decides.
#pragma once

#include <nanobind/nanobind.h>

namespace tightkv::python {

void bind_cache(nanobind::module_& module);
void bind_ops(nanobind::module_& module);
void bind_storage(nanobind::module_& module);

}  // namespace tightkv::python
