// The calls that take tokens back, or out of the middle. Their sequence is locked and open.
#pragma once

#include <cstdint>

#include "cache/state.h"

namespace tightkv::detail {

void truncate_layers(SequenceState& sequence, std::int64_t length);

void remove_range(SequenceState& sequence, const PositionRange& range, bool closing);

/// Seals the layer's old open pages, wherever they are, and packs its short ones.
void settle_layer(const LayerRef& ref);

}  // namespace tightkv::detail
