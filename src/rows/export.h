#pragma once

#include <cstddef>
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

  /// Lets the engine fill the channels that are set aside for it, while the row is at hand.
  virtual void label(std::int64_t /*position*/, std::uint16_t* /*row*/) const {}
};

/// Writes one side of the tokens that a layer holds in `range`, where it has no gaps. Unless
/// `set_aside` is 0, they carry the marks of rows/marks.h. It allocates nothing but Scratch.
void export_rows(const Sequence& sequence, int layer, Side side, const PositionRange& range,
                 int set_aside, const RowTargets& targets);

/// The most Scratch that it takes on one thread, with no more than a page of sinks.
std::size_t export_scratch_bytes(int heads, int dim);

}  // namespace tightkv::detail
