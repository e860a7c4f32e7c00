#include "ops/rows.h"

#include <bit>
#include <cmath>
#include <limits>
#include <span>

#include "arrays/checks.h"
#include "common/errors.h"

namespace tightkv::detail {
namespace {

/// Whether both arrays fill one run of memory from their first element on, in the same order.
bool same_dense_layout(const Array& a, const Array& b) {
  std::int64_t last = 0;
  for (int axis = 0; axis < a.rank; ++axis) {
    if (a.shape[axis] == 1) continue;
    if (a.strides[axis] != b.strides[axis] || a.strides[axis] < 0) return false;
    last += (a.shape[axis] - 1) * a.strides[axis];
  }
  return a.element == b.element && last + 1 == count_of(a);
}

void convert_row(const Kernels& kernels, const Array& from, const MutableArray& to) {
  FloatRow row;
  row.load(kernels, from);
  row.store(kernels, to);
}

}  // namespace

Magnitude FloatRow::load(const Kernels& kernels, const Array& row) {
  const auto dim = static_cast<int>(row.shape[0]);
  const Magnitude largest =
      kernels.load_row(address_of(row), dtype_of(row.element), row.strides[0], dim, values.data());
  if (largest > overflow_of(DType::kFloat32)) [[unlikely]] {
    // Rounding to bfloat16 would carry a NaN with a full payload over into a zero.
    for (float& value : std::span(values).first(dim)) {
      if (std::isnan(value)) value = std::copysign(std::numeric_limits<float>::quiet_NaN(), value);
    }
  }
  return largest;
}

void FloatRow::store(const Kernels& kernels, const MutableArray& row) const {
  kernels.store_row(values.data(), static_cast<int>(row.shape[0]), address_of(row),
                    dtype_of(row.element), row.strides[0]);
}

void copy_values(const Kernels& kernels, const Array& from, const MutableArray& to) {
  if (same_dense_layout(from, to)) {
    std::memcpy(to.data, from.data, count_of(from) * size_of(from.element));
  } else if (from.rank == 1 && from.element != to.element) {
    convert_row(kernels, from, to);
  } else {
    for (std::int64_t i = 0; i < from.shape[0]; ++i) {
      copy_values(kernels, part_of(from, i), part_of(to, i));
    }
  }
}

bool narrows(Element from, Element to) {
  return is_float(from) && is_float(to) && overflow_of(dtype_of(to)) < overflow_of(dtype_of(from));
}

void check_fits(const Kernels& kernels, std::string_view name, const Array& from, Element to) {
  if (!narrows(from.element, to)) return;
  if (from.rank > 1) {
    for (std::int64_t i = 0; i < from.shape[0]; ++i)
      check_fits(kernels, name, part_of(from, i), to);
    return;
  }
  const Magnitude limit = overflow_of(dtype_of(to));
  FloatRow row;
  if (row.load(kernels, from) < limit) return;
  for (const float value : std::span(row.values).first(from.shape[0])) {
    if (std::isfinite(value) && std::bit_cast<Magnitude>(std::abs(value)) >= limit) {
      refuse(name, " holds ", value, ", which overflows ", name_of(to), "; store it as ",
             name_of(from.element));
    }
  }
}

}  // namespace tightkv::detail
