// For an engine whose masks say what each query sees: one run of its sequence's positions. From one
// query of a sequence to the next, neither end of that run may fall.
#pragma once

#include <cstdint>
#include <span>

#include "attention/mask.h"
#include "tightkv/cache.h"

namespace tightkv::detail {

/// Attention over tokens that the sequence holds, with a sight for each query.
void attend_within(const Sequence& sequence, int layer, const Tensor& q,
                   std::span<const Sight> sights, const MutableTensor& out,
                   const AttendOptions& options);

/// `Cache::attend`, with a sight for each query, or none for the cache's own rules.
void append_and_attend_within(const Cache& owner, int layer, std::span<Sequence* const> sequences,
                              const Tensor& q, const Tensor& k, const Tensor& v,
                              std::span<const std::int64_t> lengths, std::span<const Sight> sights,
                              const MutableTensor& out, const AttendOptions& options);

}  // namespace tightkv::detail
