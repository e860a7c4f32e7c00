// Query-aware rounding: a lane keeps the second moments of its queries, and its keys are rounded so
// that their errors point where those queries do not.
#pragma once

#include "attention/queries.h"
#include "lanes/layer_ref.h"

namespace tightkv::detail {

/// Folds a sample of the queries into each lane's moments and balance. The lanes must be under
/// edit.
void observe_for_rounding(const LayerRef& ref, const Queries& queries);

/// The same for one head, which has nothing to do unless it `samples_queries`.
void observe_for_rounding(const LayerRef& ref, const Queries& queries, int head);
bool samples_queries(const LayerRef& ref, const Queries& queries, int head);

std::size_t moments_bytes(int width);

/// Whether a loaded lane's kQueryMoments, if it has any, are safe to use.
bool valid_moments(const LayerConfig& config, const Lane& lane);

/// Floats that `key_feedback` needs room for.
std::size_t feedback_size(const LayerConfig& config);

/// Fills `room` and returns it, as EncodeOptions::feedback; null if the lane has seen no queries.
const float* key_feedback(const LayerRef& ref, const Lane& lane, float* room);

}  // namespace tightkv::detail
