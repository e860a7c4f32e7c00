#pragma once

#include <cstdint>

#include "common/position_range.h"
#include "kernels/kernels.h"
#include "tightkv/cache.h"

namespace tightkv::detail {

/// Where tokens go, each as [heads][dim] of float16. It is asked from several threads at once.
class RowTargets {
 public:
  virtual ~RowTargets() = default;

  /// Null to leave the token out.
  [[nodiscard]] virtual std::uint16_t* row(std::int64_t position) const = 0;
};

/// Writes one side of the tokens that a layer holds in `range`, where it has no gaps. Unless
/// `set_aside` is 0, they carry the marks of rows/marks.h. It allocates nothing but Scratch.
void export_rows(const Sequence& sequence, int layer, Side side, const PositionRange& range,
                 int set_aside, const RowTargets& targets);

}  // namespace tightkv::detail
