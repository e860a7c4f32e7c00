// The int8 formats of ExecuTorch and Cactus, which differ only in their groups and zero points.
#include <bit>
#include <cmath>

#include "arrays/checks.h"
#include "common/errors.h"
#include "ops/rows.h"
#include "tightkv/ops.h"

namespace tightkv {

using namespace detail;

namespace {

using Codes = std::array<std::int8_t, kMaxHeadDim>;

/// The last axis of an array, as one of its rows in the order of their indices.
template <class Void>
BasicArray<Void> nth_row(BasicArray<Void> array, std::int64_t row) {
  const int last = array.rank - 1;
  for (int axis = last - 1; axis >= 0; --axis) {
    const std::int64_t offset = row % array.shape[axis] * array.strides[axis];
    array.data = address_of(array) + offset * size_of(array.element);
    row /= array.shape[axis];
  }
  return {array.data, array.element, 1, {array.shape[last]}, {array.strides[last]}};
}

template <class Void>
BasicArray<Void> nth_group(BasicArray<Void> row, std::int64_t index, int group) {
  row.data = address_of(row, index * group);
  row.shape[0] = std::min<std::int64_t>(group, row.shape[0] - index * group);
  return row;
}

MutableArray view_of(Codes& codes, std::int64_t count) {
  return MutableArray::contiguous(codes.data(), Element::kInt8, {count});
}

/// How an array of floats divides into rows and groups.
struct Grouping {
  Grouping(std::string_view name, const Array& floats, int group)
      : whole(floats, "the shape of the floats"), per_group(floats, "[..., groups]") {
    check_array(name, floats, whole);
    check_element(name, floats, kFloats);
    check_row_length(name, floats);
    if (group < 1) refuse("group is ", group, "; pass the channels that share a scale, 1 or more");
    dim = floats.shape[floats.rank - 1];
    rows = count_of(floats) / dim;
    groups = ceil_div(dim, group);
    per_group.sizes[floats.rank - 1] = groups;
  }

  Shape whole;
  Shape per_group;
  std::int64_t dim;
  std::int64_t rows;
  std::int64_t groups;
};

void check_finite(const Kernels& kernels, const Array& row, std::int64_t index) {
  FloatRow floats;
  if (floats.load(kernels, row) < overflow_of(DType::kFloat32)) return;
  refuse("row ", index, " of x holds NaN or infinity, which int8 cannot; ",
         "check the model, which may have overflowed");
}

}  // namespace

void ops::quantize_int8(const Array& x, int group, const MutableArray& codes,
                        const MutableArray& scales, const std::optional<MutableArray>& zero_points,
                        const Threads& threads) {
  const Grouping grouping("x", x, group);
  const auto check = [&](std::string_view name, const MutableArray& array, const Shape& shape,
                         Element element) {
    check_destination(name, array, shape);
    check_element(name, array, element);
    check_apart("x", x, name, array);
  };
  check("codes", codes, grouping.whole, Element::kInt8);
  check("scales", scales, grouping.per_group, Element::kFloat32);
  if (zero_points) check("zero_points", *zero_points, grouping.per_group, Element::kInt8);
  const Executor executor = executor_of(threads);
  const Kernels& kernels = active_kernels();
  for_each_index(executor, grouping.rows, grouping.dim,
                 [&](std::int64_t row) { check_finite(kernels, nth_row(x, row), row); });

  for_each_index(executor, grouping.rows, grouping.dim, [&](std::int64_t row) {
    const Array from = nth_row(x, row);
    const MutableArray to = nth_row(codes, row);
    const MutableArray row_scales = nth_row(scales, row);
    FloatRow floats;
    Codes rounded;
    for (std::int64_t i = 0; i < grouping.groups; ++i) {
      const Array part = nth_group(from, i, group);
      floats.load(kernels, part);
      const Int8Group chosen = kernels.engines->quantize(
          floats.values.data(), static_cast<int>(part.shape[0]), !zero_points, rounded.data());
      copy_values(kernels, view_of(rounded, part.shape[0]), nth_group(to, i, group));
      set_value(chosen.scale, row_scales, i);
      if (zero_points) set_value(chosen.zero_point, nth_row(*zero_points, row), i);
    }
  });
}

void ops::dequantize_int8(const Array& codes, int group, const Array& scales,
                          const std::optional<Array>& zero_points, const MutableArray& out,
                          const Threads& threads) {
  const Grouping grouping("out", out, group);
  check_destination("out", out, grouping.whole);
  const auto check = [&](std::string_view name, const Array& array, const Shape& shape,
                         Element element) {
    check_array(name, array, shape);
    check_element(name, array, element);
    check_apart(name, array, "out", out);
  };
  check("codes", codes, grouping.whole, Element::kInt8);
  check("scales", scales, grouping.per_group, Element::kFloat32);
  if (zero_points) check("zero_points", *zero_points, grouping.per_group, Element::kInt8);
  const Executor executor = executor_of(threads);
  const Kernels& kernels = active_kernels();
  for_each_index(executor, grouping.rows, grouping.groups, [&](std::int64_t row) {
    const Array row_scales = nth_row(scales, row);
    for (std::int64_t i = 0; i < grouping.groups; ++i) {
      check_scale("a value of scales", value_at<float>(row_scales, i));
    }
  });

  const auto limit = std::bit_cast<float>(overflow_of(dtype_of(out.element)) - 1);
  for_each_index(executor, grouping.rows, grouping.dim, [&](std::int64_t row) {
    const Array from = nth_row(codes, row);
    const Array row_scales = nth_row(scales, row);
    const MutableArray to = nth_row(out, row);
    FloatRow floats;
    Codes padded{};
    for (std::int64_t i = 0; i < grouping.groups; ++i) {
      const Array part = nth_group(from, i, group);
      copy_values(kernels, part, view_of(padded, part.shape[0]));
      Int8Group chosen{value_at<float>(row_scales, i)};
      if (zero_points) chosen.zero_point = value_at<std::int8_t>(nth_row(*zero_points, row), i);
      kernels.engines->dequantize(padded.data(),
                                  round_up(static_cast<int>(part.shape[0]), kGroupCodes), chosen,
                                  limit, floats.values.data());
      floats.store(kernels, nth_group(to, i, group));
    }
  });
}

}  // namespace tightkv
