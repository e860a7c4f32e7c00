#include "arrays/checks.h"

#include <bit>
#include <cmath>

#include "arrays/geometry.h"
#include "common/errors.h"
#include "formats/rotation.h"

namespace tightkv::detail {
namespace {

std::string text_of(const std::array<std::int64_t, ops::kMaxRank>& values, int rank,
                    bool any_size = false) {
  std::string text;
  for (int axis = 0; axis < rank; ++axis) {
    const bool any = any_size && values[axis] == kAnySize;
    text.append(axis == 0 ? "" : ", ").append(any ? "any" : std::to_string(values[axis]));
  }
  return "[" + text + "]";
}

Geometry geometry_of(const Array& array) {
  const auto rank = static_cast<std::size_t>(array.rank);
  return {
      array.data, size_of(array.element), {array.shape.data(), rank}, {array.strides.data(), rank}};
}

}  // namespace

Shape::Shape(std::initializer_list<std::int64_t> given, std::string_view meaning)
    : rank(static_cast<int>(given.size())), axes(meaning) {
  std::copy(given.begin(), given.end(), sizes.begin());
}

Shape::Shape(const Array& like, std::string_view meaning)
    : rank(std::clamp(like.rank, 0, ops::kMaxRank)), sizes(like.shape), axes(meaning) {}

std::string_view name_of(Element element) {
  constexpr std::array<std::string_view, 9> kNames{"float32",       "float16",     "bfloat16",
                                                   "float8_e4m3fn", "float8_e5m2", "uint8",
                                                   "int8",          "int32",       "int64"};
  const auto index = static_cast<std::size_t>(element);
  if (index >= kNames.size()) refuse("unknown element number ", index, "; use one of ops::Element");
  return kNames[index];
}

std::string describe(const Array& array) {
  const int rank = std::clamp(array.rank, 0, ops::kMaxRank);
  return message(name_of(array.element), " ", text_of(array.shape, rank), " with strides ",
                 text_of(array.strides, rank));
}

void check_array(std::string_view name, const Array& array, const Shape& shape) {
  if (array.rank != shape.rank) {
    refuse(name, " has ", array.rank, " axes; pass ", shape.rank, ", as ", shape.axes);
  }
  static_cast<void>(name_of(array.element));
  for (int axis = 0; axis < array.rank; ++axis) {
    const std::int64_t size = array.shape[axis];
    if (shape.sizes[axis] != kAnySize && shape.sizes[axis] != size) {
      refuse(name, " has shape ", text_of(array.shape, array.rank), ", but ", shape.axes, " is ",
             text_of(shape.sizes, shape.rank, true), "; reshape or transpose it");
    }
  }
  if (!geometry_of(array).is_possible()) {
    refuse(name, " is ", describe(array), ", which no memory can hold; pass its true sizes");
  }
  if (array.data == nullptr && count_of(array) != 0) {
    refuse(name, " is a null pointer with shape ", text_of(array.shape, array.rank),
           "; pass its data");
  }
}

void check_destination(std::string_view name, const MutableArray& array, const Shape& shape) {
  check_array(name, array, shape);
  if (geometry_of(array).elements_share_memory()) {
    refuse(name, " has strides ", text_of(array.strides, array.rank), " for shape ",
           text_of(array.shape, array.rank),
           ", so its elements share memory; pass an array that is not broadcast");
  }
}

void check_array(std::string_view name, const Tensor& tensor, const Shape& shape) {
  static_cast<void>(name_of(tensor.dtype));
  check_array(name, array_of(tensor), shape);
}

void check_destination(std::string_view name, const MutableTensor& tensor, const Shape& shape) {
  static_cast<void>(name_of(tensor.dtype));
  check_destination(name, array_of(tensor), shape);
}

void check_element(std::string_view name, const Array& array, std::span<const Element> allowed) {
  if (std::find(allowed.begin(), allowed.end(), array.element) != allowed.end()) return;
  std::string names;
  for (const Element element : allowed) {
    names.append(names.empty() ? "" : " or ").append(name_of(element));
  }
  refuse(name, " has dtype ", name_of(array.element), "; pass ", names);
}

void check_element(std::string_view name, const Array& array, Element allowed) {
  check_element(name, array, {&allowed, 1});
}

void check_row_length(std::string_view name, const Array& array) {
  const std::int64_t length = array.rank == 0 ? 0 : array.shape[array.rank - 1];
  if (length < 1 || length > kMaxHeadDim) {
    refuse(name, " has shape ", text_of(array.shape, array.rank), "; pass a last axis of 1 to ",
           kMaxHeadDim, " channels");
  }
}

bool may_overlap(const Array& a, const Array& b) {
  return geometry_of(a).may_overlap(geometry_of(b));
}

void check_apart(std::string_view name, const Array& input, std::string_view output_name,
                 const Array& output) {
  if (may_overlap(input, output)) {
    refuse(name, " lies in the memory of ", output_name, ", which is written to; pass a copy");
  }
}

bool same_layout(const Array& a, const Array& b) {
  if (a.element != b.element || a.rank != b.rank) return false;
  for (int axis = 0; axis < a.rank; ++axis) {
    if (a.shape[axis] != b.shape[axis]) return false;
    if (a.shape[axis] > 1 && a.strides[axis] != b.strides[axis]) return false;
  }
  return true;
}

void check_scale(std::string_view name, float scale) {
  if (!std::isfinite(scale) || scale <= 0) {
    refuse(name, " is ", scale, "; pass a finite number above 0");
  }
}

void check_values(const Kernels& kernels, std::string_view name, const Tensor& tensor,
                  DType storage) {
  check_values(kernels, name, tensor, storage, {0, tensor.shape[0]});
}

void check_values(const Kernels& kernels, std::string_view name, const Tensor& tensor,
                  DType storage, const PositionRange& tokens) {
  const auto dim = static_cast<int>(tensor.shape[2]);
  const Magnitude limit = overflow_of(storage);
  alignas(64) std::array<float, kMaxHeadDim> row;
  for (std::int64_t token = tokens.start; token < tokens.stop; ++token) {
    for (std::int64_t head = 0; head < tensor.shape[1]; ++head) {
      if (kernels.load_row(row_of(tensor, token, head), tensor.dtype, tensor.strides[2], dim,
                           row.data()) < limit) {
        continue;
      }
      int channel = 0;
      while (std::bit_cast<Magnitude>(std::abs(row[channel])) < limit) ++channel;
      const float value = row[channel];
      const std::string where = message(name, "[", token, ", ", head, ", ", channel, "] is ");
      if (!std::isfinite(value)) {
        refuse(where, std::isnan(value) ? "NaN" : "infinite",
               ", but every value must be finite; check the model, which may have overflowed");
      }
      refuse(where, value, ", which overflows the cache's dtype, ", name_of(storage),
             "; make the cache with dtype=",
             storage == DType::kFloat16 ? R"("bfloat16" or "float32")" : R"("float32")");
    }
  }
}

}  // namespace tightkv::detail
