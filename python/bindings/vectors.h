// Flat arrays.
#pragma once

#include <nanobind/ndarray.h>

#include <span>

namespace tightkv::python {

namespace nb = nanobind;

template <class T>
using Vector = nb::ndarray<const T, nb::ndim<1>, nb::c_contig, nb::device::cpu>;

template <class T>
std::span<const T> span_of(const Vector<T>& vector) {
  return {vector.data(), vector.size()};
}

}  // namespace tightkv::python
