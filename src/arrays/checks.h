// Checks on the caller's arrays. A Tensor is checked as the Array that it is.
#pragma once

#include <initializer_list>
#include <span>
#include <string>
#include <string_view>

#include "arrays/addressing.h"
#include "common/position_range.h"
#include "kernels/kernels.h"

namespace tightkv::detail {

inline constexpr std::int64_t kAnySize = -1;

inline constexpr std::array kFloats{Element::kFloat32, Element::kFloat16, Element::kBFloat16};
inline constexpr std::array kIndices{Element::kInt32, Element::kInt64};

/// The sizes that an array must have, and what they mean, such as "[tokens, heads, dim]".
struct Shape {
  Shape(std::initializer_list<std::int64_t> given, std::string_view meaning);
  Shape(const Array& like, std::string_view meaning);

  int rank;
  std::array<std::int64_t, ops::kMaxRank> sizes{};
  std::string_view axes;
};

std::string_view name_of(Element element);

/// Such as "float16 [2, 8] with strides [8, 1]".
std::string describe(const Array& array);

/// Refuses another shape, an unknown type, a null pointer, and extents that overflow.
void check_array(std::string_view name, const Array& array, const Shape& shape);

/// The same, and refuses elements that share memory.
void check_destination(std::string_view name, const MutableArray& array, const Shape& shape);

void check_array(std::string_view name, const Tensor& tensor, const Shape& shape);
void check_destination(std::string_view name, const MutableTensor& tensor, const Shape& shape);

void check_element(std::string_view name, const Array& array, std::span<const Element> allowed);
void check_element(std::string_view name, const Array& array, Element allowed);

/// Refuses a last axis that is empty, or longer than a head can be.
void check_row_length(std::string_view name, const Array& array);

inline Array flat_array(std::span<const float> values) {
  return Array::contiguous(values.data(), Element::kFloat32, {std::ssize(values)});
}

/// Whether the spans of memory of two checked arrays meet.
bool may_overlap(const Array& a, const Array& b);

/// Refuses an input that may overlap an output.
void check_apart(std::string_view name, const Array& input, std::string_view output_name,
                 const Array& output);

/// Whether the types, shapes and strides agree, as far as they affect an address.
bool same_layout(const Array& a, const Array& b);

/// Refuses a scale that is not finite and above 0.
void check_scale(std::string_view name, float scale);

/// Refuses the first element that is NaN or infinite, or that overflows `storage`. This is the only
/// check that reads an array.
void check_values(const Kernels& kernels, std::string_view name, const Tensor& tensor,
                  DType storage);

/// The same for some of the tokens.
void check_values(const Kernels& kernels, std::string_view name, const Tensor& tensor,
                  DType storage, const PositionRange& tokens);

}  // namespace tightkv::detail
