// Which open pages are sealed together, so that a lane that has been cut gets full pages again.
#pragma once

#include <cstddef>

#include "lanes/layer_ref.h"

namespace tightkv::detail {

/// How many tokens the open page at `index` should get. After a sealed page that was cut short, it
/// is what that one lacks, since sealing will make one page of the two.
int room_at(const LayerConfig& config, const Lane& lane, std::size_t index);

/// Whether the open page at `index` is to fill the sealed one before it.
bool fills_a_cut(const LayerConfig& config, const Lane& lane, std::size_t index);

/// The end of the open pages, from `begin` on, that will be sealed as one. Sets whether that is
/// full.
std::size_t end_of_sealing(const LayerConfig& config, const Lane& lane, std::size_t begin,
                           bool& full);

/// Makes one page of each such run of the `due` pages, which are under edit. Returns their new
/// range.
PageRange join_pieces(const LayerRef& ref, Lane& lane, PageRange due);

}  // namespace tightkv::detail
