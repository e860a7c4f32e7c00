#include "lanes/tensor_checks.h"

#include "common/errors.h"
#include "common/geometry.h"
#include "formats/dtype.h"

namespace tightkv::detail {
namespace {

std::string text_of(const std::array<std::int64_t, 3>& values) {
  return message("[", values[0], ", ", values[1], ", ", values[2], "]");
}

Geometry geometry_of(const Tensor& tensor) {
  return {tensor.data, size_of(tensor.dtype), tensor.shape, tensor.strides};
}

}  // namespace

void check_input(std::string_view name, const Tensor& tensor,
                 const std::array<std::int64_t, 3>& shape, std::string_view axes) {
  if (tensor.shape != shape) {
    refuse(name, " has shape ", text_of(tensor.shape), ", but ", axes, " is ", text_of(shape),
           "; reshape or transpose it");
  }
  static_cast<void>(name_of(tensor.dtype));
  if (!geometry_of(tensor).is_possible()) {
    refuse(name, " has shape ", text_of(shape), " and strides ", text_of(tensor.strides),
           ", which no memory can hold; pass the array's true sizes");
  }
  if (tensor.data == nullptr && !geometry_of(tensor).empty()) {
    refuse(name, " is a null pointer with shape ", text_of(shape), "; pass its data");
  }
}

void check_output(std::string_view name, const MutableTensor& tensor,
                  const std::array<std::int64_t, 3>& shape, std::string_view axes) {
  check_input(name, as_input(tensor), shape, axes);
  if (geometry_of(as_input(tensor)).elements_share_memory()) {
    refuse(name, " has strides ", text_of(tensor.strides), " for shape ", text_of(shape),
           ", so its elements share memory; pass an array that is not broadcast");
  }
}

bool may_overlap(const Tensor& a, const Tensor& b) {
  return geometry_of(a).may_overlap(geometry_of(b));
}

}  // namespace tightkv::detail
