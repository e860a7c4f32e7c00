// Flat arrays, and calls that read them without the interpreter's lock.
#pragma once

#include <nanobind/ndarray.h>

#include <span>

namespace tightkv::python {

namespace nb = nanobind;

using Unlocked = nb::call_guard<nb::gil_scoped_release>;

template <class Call>
auto without_lock(const Call& call) {
  const nb::gil_scoped_release unlocked;
  return call();
}

template <class T>
using Vector = nb::ndarray<const T, nb::ndim<1>, nb::c_contig, nb::device::cpu>;

template <class T>
std::span<const T> span_of(const Vector<T>& vector) {
  return {vector.data(), vector.size()};
}

}  // namespace tightkv::python
