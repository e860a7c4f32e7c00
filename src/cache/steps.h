// The calls that add tokens or attend, in order: check, write, attend, seal, evict, commit.
// Their sequences are locked and open.
#pragma once

#include <cstdint>
#include <span>

#include "cache/state.h"

namespace tightkv::detail {

struct NewTokens {
  const Tensor& k;
  const Tensor& v;
};

void append_tokens(SequenceState& sequence, int layer, const NewTokens& tokens);

/// `lengths` has an entry for each sequence, and `sights`, unless it is null, for each query.
void append_and_attend(CacheState& cache, std::span<SequenceState* const> sequences,
                       std::span<const std::int64_t> lengths, int layer, const Tensor& q,
                       const NewTokens& tokens, const MutableTensor& out,
                       const AttendOptions& options, const Sight* sights = nullptr);

void attend_only(SequenceState& sequence, int layer, const Tensor& q, const MutableTensor& out,
                 const AttendOptions& options);

}  // namespace tightkv::detail
