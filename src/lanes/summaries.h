// A lane's summaries: tokens that each stand for a group of evicted ones, and have an offset for
// their logit. Each has the position of its group's newest token, so masks treat it as that.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "lanes/layer_ref.h"

namespace tightkv::detail {

struct Summary {
  std::int32_t position = 0;
  float offset = 0;          // In units of log 2.
  std::vector<float> key;    // [key width]
  std::vector<float> value;  // [value width]
};

int summary_count(const Lane& lane);

/// What so many add to a cache's bytes.
std::size_t summary_bytes(const LaneFormat& format, int count);

/// Oldest first.
std::vector<Summary> read_summaries(const LayerRef& ref, const Lane& lane);

/// Replaces those of a lane that is under edit. They must be in order of position.
void write_summaries(const LayerRef& ref, Lane& lane, std::span<const Summary> summaries);

/// Drops every one that may stand for a token from `position` on.
void drop_summaries_from(const LayerRef& ref, Lane& lane, std::int64_t position);

/// Moves those after a gap down with the tokens. None may lie within it.
void move_summaries(const LayerRef& ref, Lane& lane, const PositionRange& gap);

/// Kernels::attend for the summaries.
void attend_to_summaries(const Kernels& kernels, const LaneFormat& format, const Lane& lane,
                         QueryRows queries, const SoftmaxState& state);

/// Whether a loaded lane's kSummaries, if it has any, are safe to use.
bool valid_summaries(const LayerConfig& config, const LayerHeader& layer, const Lane& lane);

}  // namespace tightkv::detail
