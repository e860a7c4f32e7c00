// Attention over pages that edits have left in pieces. A kernel pays for a whole page with every
// entry, and prepares its queries again for every turn. So the entries of one block are first
// gathered in a copy, which it reads once.
#pragma once

#include <span>

#include "kernels/kernels.h"

namespace tightkv::detail {

/// Kernels::attend, for a lane's pages of any precision and in any number of pieces.
void attend_pages(const Kernels& kernels, const LaneFormat& format, std::span<const Page> pages,
                  const QueryRows& queries, const SoftmaxState& state);

}  // namespace tightkv::detail
