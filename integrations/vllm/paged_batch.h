#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <span>

#include "attention/request.h"
#include "tightkv/ops.h"
#include "vllm/page_gatherer.h"

namespace tightkv::detail {

struct PagedSequence {
  std::int64_t first_query;
  std::int64_t queries;
  std::int64_t length;
};

/// The pools and sequences of a `paged_attention` call, checked: every token that a query sees
/// lies within the pools.
struct PagedBatch {
  PagedBatch(const Array& key_cache, const Array& value_cache, const Array& cu_seqlens_q,
             const Array& seqused_k, const Array& block_table, std::int64_t tokens,
             const ops::PagedAttentionOptions& options, Scratch& scratch);

  PagedPools pools;
  AttendedLayer layer;
  bool causal;
  std::span<PagedSequence> sequences;
  std::span<float> key_factors;  // [sequences, heads]: a gathered key is so many times too small.
  std::span<float> value_factors;
};

}  // namespace tightkv::detail
