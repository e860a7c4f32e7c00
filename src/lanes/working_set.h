// Decoding from the few pages of a long lane that matter, while all of them are kept.
#pragma once

#include <cstdint>
#include <span>

#include "attention/queries.h"
#include "lanes/layer_ref.h"

namespace tightkv::detail {

/// Shorter lanes have little to gain, and are read whole.
inline constexpr std::int64_t kWholeTokens = 4096;

inline bool is_long(const Lane& lane) { return lane.held > kWholeTokens; }

/// What a call's queries do with one lane.
struct LanePass {
  std::span<const Page> pages{};  // The only ones that they read; empty for all that they see.
  PageWeights weights{};          // Where a full pass notes how much the pages matter.
};

/// For a layer whose new tokens are written. `passes`, one for each head, start empty.
void plan_passes(const LayerRef& ref, const Queries& queries, std::span<LanePass> passes,
                 Scratch& scratch);

/// Gives the lanes that have had a full pass a new working set. Their headers are under edit.
/// They compete for places with the lanes of all the sequence's `layers`.
void choose_working_sets(const LayerRef& ref, std::span<const Layer> layers, const Queries& queries,
                         std::span<const LanePass> passes);

struct ChosenPage {
  std::uint32_t index;
  std::int32_t first;  // Its position, which shows whether the index still holds.
};

/// In order, and without the newest pages, which are always read.
std::span<const ChosenPage> chosen_pages(const Lane& lane);

/// Drops a working set that tokens now taken back had a say in.
void truncate_working_set(const LayerRef& ref, Lane& lane);

}  // namespace tightkv::detail
