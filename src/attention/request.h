#pragma once

#include <cstdint>

#include "attention/output.h"
#include "attention/queries.h"
#include "common/executor.h"
#include "tightkv/cache.h"

namespace tightkv::detail {

/// What a request needs to know of the tokens that it attends to.
struct AttendedLayer {
  int heads = 0;
  LaneFormat format;
  std::int64_t sinks = 0;
  std::int64_t window = 0;  // 0 for none.
  QueryForm query_form{};
};

/// The queries, options and output of a call, checked. While it lasts, so does its thread count.
///
/// Results go to a copy first if the call may yet be refused for want of room, or if writing them
/// could change queries still to be read.
class AttentionRequest {
 public:
  AttentionRequest(const Kernels& kernels, const Executor& executor, bool may_lack_room,
                   const AttendedLayer& layer, const Tensor& q, const MutableTensor& out,
                   const AttendOptions& options, Scratch& scratch);

  /// Some of the call's tokens, which are the last of a sequence of `length`.
  [[nodiscard]] Queries queries(std::int64_t first_token, std::int64_t tokens,
                                std::int64_t length) const;
  [[nodiscard]] const SoftmaxOutput& output() const { return output_; }

  /// Call once the call has succeeded.
  void deliver() const noexcept;

 private:
  const Kernels& kernels_;
  ThreadsForCall threads_;
  Queries queries_;
  MutableTensor out_;
  std::span<float> lse_;
  SoftmaxOutput output_;
};

}  // namespace tightkv::detail
