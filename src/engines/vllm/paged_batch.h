#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <span>

#include "engines/vllm/page_gatherer.h"
#include "lanes/layer_ref.h"
#include "tightkv/ops.h"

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

  /// The position of the newest token that query number `query` of a sequence sees.
  [[nodiscard]] std::int64_t newest_seen(const PagedSequence& sequence, std::int64_t query) const {
    return causal ? sequence.length - sequence.queries + query : sequence.length - 1;
  }

  PagedPools pools;
  LayerConfig config;
  bool causal;
  std::span<PagedSequence> sequences;
  std::span<float> key_factors;  // [heads]: a gathered key is so many times too small.
  std::span<float> value_factors;
};

}  // namespace tightkv::detail
