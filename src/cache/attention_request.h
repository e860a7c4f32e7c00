#pragma once

#include <cstdint>

#include "cache/state.h"
#include "lanes/queries.h"
#include "lanes/softmax_output.h"

namespace tightkv::detail {

/// The queries, options and output of a call, checked. While it lasts, so does its thread count.
///
/// Results go to a copy first if the call may yet be refused for want of room, or if writing them
/// could change queries still to be read.
class AttentionRequest {
 public:
  AttentionRequest(const CacheState& cache, const LayerConfig& config, const Tensor& q,
                   const MutableTensor& out, const AttendOptions& options, Scratch& scratch)
      : AttentionRequest(cache.runtime.kernels, cache.options.max_bytes.has_value(), config, q, out,
                         options, scratch) {}

  AttentionRequest(const Kernels& kernels, bool may_lack_room, const LayerConfig& config,
                   const Tensor& q, const MutableTensor& out, const AttendOptions& options,
                   Scratch& scratch);

  [[nodiscard]] Queries queries(std::int64_t first_token, std::int64_t tokens) const;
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
