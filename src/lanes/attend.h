#pragma once

#include <span>

#include "attention/driver.h"
#include "attention/queries.h"
#include "lanes/layer_ref.h"
#include "lanes/working_set.h"

namespace tightkv::detail {

/// Attention straight from the pages, of `queries[i]` over `layers[i]`. It changes no layer.
/// `passes`, [layers][heads], say what each lane reads; without them, it is everything.
void attend_lanes(Runtime& runtime, const LayerConfig& config, std::span<const Layer* const> layers,
                  std::span<const Queries> queries, const SoftmaxOutput& output,
                  std::span<const LanePass> passes = {}, SideTasks* side_tasks = nullptr);

}  // namespace tightkv::detail
