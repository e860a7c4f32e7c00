#pragma once

#include <span>

#include "attention/driver.h"
#include "attention/queries.h"
#include "lanes/layer_ref.h"

namespace tightkv::detail {

/// Attention straight from the pages, of `queries[i]` over `layers[i]`. It changes no layer.
void attend_lanes(Runtime& runtime, const LayerConfig& config, std::span<const Layer* const> layers,
                  std::span<const Queries> queries, const SoftmaxOutput& output,
                  SideTasks* side_tasks = nullptr);

}  // namespace tightkv::detail
