// A few queries from all over a lane's past, kept in its kQuerySample. Summaries are fitted to
// them.
#pragma once

#include <cstdint>

#include "attention/queries.h"
#include "lanes/layer_ref.h"

namespace tightkv::detail {

/// Lets some of a call's queries into each lane's sample. The lanes must be under edit.
void sample_queries(const LayerRef& ref, const Queries& queries);

/// Drops those of tokens that the layer no longer has. The lanes must be under edit.
void trim_query_sample(const LayerRef& ref);

/// The sample, moved to just past the layer's end, from where it sees every token. It may be empty.
QueryRows sample_as_questions(const LayerRef& ref, const Lane& lane, Scratch& scratch);

/// Whether a loaded lane's kQuerySample, if it has one, is safe to use.
bool valid_query_sample(const LaneFormat& format, const Lane& lane);

}  // namespace tightkv::detail
