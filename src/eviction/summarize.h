// Makes the summaries that stand for evicted tokens.
//
// Tokens are grouped by the logits that the lane's sample of queries gives them. A summary is its
// group's mean, weighted by attention, and its offset makes it draw what the whole group did.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "lanes/summaries.h"

namespace tightkv::detail {

/// At most `most`, for the lane's present summaries and the tokens whose flag is not set.
std::vector<Summary> summarize(const LayerRef& ref, const Lane& lane,
                               std::span<const std::uint8_t> keep, int most);

}  // namespace tightkv::detail
