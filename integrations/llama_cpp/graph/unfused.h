// Attention as llama.cpp computes it without flash attention: keys times queries, perhaps a soft
// cap, a softmax, and values times that.
#pragma once

#include <optional>
#include <vector>

#include "host/host.h"

namespace tightkv::llama {

struct UnfusedAttention {
  /// Nothing unless the node is the last of one, whose keys are in a CacheBuffer.
  static std::optional<UnfusedAttention> ending_in(const ggml::Host& host, ggml::Tensor& node);

  ggml::Tensor* logits;  // Its sources are the keys and the queries.
  ggml::Tensor* soft_max;
  ggml::Tensor* result;
  const ggml::Tensor* values;          // The cache's view.
  std::vector<ggml::Tensor*> between;  // All its nodes but the logits and the result.

  /// For one with nodes that do no more than scale and cap the logits. Throws Unservable.
  [[nodiscard]] ggml::AttentionParams params(const ggml::Host& host) const;
};

}  // namespace tightkv::llama
