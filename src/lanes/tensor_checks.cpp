#include "lanes/tensor_checks.h"

#include <algorithm>
#include <cstdlib>
#include <limits>
#include <utility>

#include "common/errors.h"
#include "formats/dtype.h"

namespace tightkv::detail {
namespace {

// Leaves room to add three such extents, in bytes.
constexpr std::int64_t kMostElements = std::numeric_limits<std::int64_t>::max() / 16;

std::string text_of(const std::array<std::int64_t, 3>& values) {
  return message("[", values[0], ", ", values[1], ", ", values[2], "]");
}

bool is_empty(const Tensor& tensor) {
  return std::find(tensor.shape.begin(), tensor.shape.end(), 0) != tensor.shape.end();
}

bool product_fits(std::int64_t a, std::int64_t b, std::int64_t& product) {
  return !__builtin_mul_overflow(a, b, &product) && product <= kMostElements &&
         product >= -kMostElements;
}

/// The first byte and the one after the last.
std::pair<std::uintptr_t, std::uintptr_t> span_of(const Tensor& tensor) {
  auto low = reinterpret_cast<std::uintptr_t>(tensor.data);
  std::uintptr_t high = low + size_of(tensor.dtype);
  for (int axis = 0; axis < 3; ++axis) {
    const std::int64_t reach = (tensor.shape[axis] - 1) * tensor.strides[axis];
    (reach < 0 ? low : high) += reach * size_of(tensor.dtype);
  }
  return {low, high};
}

}  // namespace

void check_input(std::string_view name, const Tensor& tensor,
                 const std::array<std::int64_t, 3>& shape, std::string_view axes) {
  if (tensor.shape != shape) {
    refuse(name, " has shape ", text_of(tensor.shape), ", but ", axes, " is ", text_of(shape),
           "; reshape or transpose it");
  }
  static_cast<void>(name_of(tensor.dtype));
  std::int64_t elements = 1;
  for (int axis = 0; axis < 3; ++axis) {
    std::int64_t reach = 0;
    if (shape[axis] < 0 || !product_fits(elements, shape[axis], elements) ||
        !product_fits(std::max<std::int64_t>(shape[axis] - 1, 0), tensor.strides[axis], reach)) {
      refuse(name, " has shape ", text_of(shape), " and strides ", text_of(tensor.strides),
             ", which no memory can hold; pass the array's true sizes");
    }
  }
  if (tensor.data == nullptr && elements != 0) {
    refuse(name, " is a null pointer with shape ", text_of(shape), "; pass its data");
  }
}

void check_output(std::string_view name, const MutableTensor& tensor,
                  const std::array<std::int64_t, 3>& shape, std::string_view axes) {
  check_input(name, as_input(tensor), shape, axes);
  if (is_empty(as_input(tensor))) return;
  std::array<std::pair<std::int64_t, std::int64_t>, 3> steps;
  for (int axis = 0; axis < 3; ++axis) {
    steps[axis] = {shape[axis] > 1 ? std::abs(tensor.strides[axis]) : 0, shape[axis]};
  }
  std::sort(steps.begin(), steps.end());
  std::int64_t reach = 0;
  for (const auto& [stride, size] : steps) {
    if (size > 1 && stride <= reach) {
      refuse(name, " has strides ", text_of(tensor.strides), " for shape ", text_of(shape),
             ", so its elements share memory; pass an array that is not broadcast");
    }
    reach += (size - 1) * stride;
  }
}

bool may_overlap(const Tensor& a, const Tensor& b) {
  if (is_empty(a) || is_empty(b)) return false;
  const auto [a_low, a_high] = span_of(a);
  const auto [b_low, b_high] = span_of(b);
  return a_low < b_high && b_low < a_high;
}

}  // namespace tightkv::detail
