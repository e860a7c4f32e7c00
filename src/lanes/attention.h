#pragma once

#include <cstdint>
#include <span>

#include "lanes/layer_ref.h"
#include "lanes/queries.h"
#include "lanes/softmax_output.h"

namespace tightkv::detail {

/// One sequence's part of a call.
struct AttentionPart {
  Layer* layer = nullptr;
  Queries queries;
  std::int64_t first_token = 0;  // Where its tokens start in the output.
};

/// Causal attention straight from the pages. It changes no layer.
void attend_pages(Runtime& runtime, const LayerConfig& config, std::span<const AttentionPart> parts,
                  const SoftmaxOutput& output);

}  // namespace tightkv::detail
