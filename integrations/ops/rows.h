// Moving rows, the last axes of checked arrays, between types and layouts.
#pragma once

#include <array>
#include <string_view>

#include "arrays/addressing.h"
#include "common/errors.h"
#include "common/executor.h"
#include "common/limits.h"
#include "formats/rotation.h"
#include "kernels/kernels.h"
#include "tightkv/ops.h"

namespace tightkv::detail {

/// Work on fewer elements than this is done before another thread would wake.
inline constexpr std::int64_t kElementsWorthThreads = 1 << 16;

/// One row as floats, padded as the kernels want.
struct FloatRow {
  /// `row` has rank 1. Returns the largest magnitude.
  Magnitude load(const Kernels& kernels, const Array& row);
  void store(const Kernels& kernels, const MutableArray& row) const;

  alignas(64) std::array<float, kMaxHeadDim> values;
};

/// Copies an array of rank 1 or more to one of the same shape. Floats are converted by value;
/// anything else must have the same type.
void copy_values(const Kernels& kernels, const Array& from, const MutableArray& to);

/// Refuses a finite value of `from` that would overflow `to`.
void check_fits(const Kernels& kernels, std::string_view name, const Array& from, Element to);

/// Whether `check_fits` can refuse anything.
bool narrows(Element from, Element to);

inline Executor executor_of(const ops::Threads& threads) {
  if (threads.count) check_range("threads", *threads.count, 1, kMaxThreads);
  return {threads.count, threads.parallel_for};
}

/// Which of several threads writes a destination row. Neighbours mostly share one, and its cache.
inline std::int64_t stripe_of(std::int64_t row, std::int64_t stripes) { return row / 16 % stripes; }

/// Calls `visit(i)` for every i below `count`, on threads if items of so many elements merit them.
template <class Visit>
void for_each_index(const Executor& executor, std::int64_t count, std::int64_t elements,
                    const Visit& visit) {
  const std::int64_t step = ceil_div(kElementsWorthThreads, std::max<std::int64_t>(elements, 1));
  executor.run(ceil_div(count, step), [&](std::size_t task) {
    const std::int64_t begin = static_cast<std::int64_t>(task) * step;
    for (std::int64_t i = begin; i < std::min(begin + step, count); ++i) visit(i);
  });
}

}  // namespace tightkv::detail
