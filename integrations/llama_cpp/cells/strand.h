#pragma once

#include <cstdint>
#include <vector>

#include "cells/cell.h"
#include "tightkv/cache.h"

namespace tightkv::llama {

/// A token of a strand. It is *live* until its cell is written again or found unused.
struct Entry {
  Cell cell;
  Stamp stamp;
};

/// A Sequence, and the cell of each of its tokens. A live token may be in several strands, which
/// share its pages. One of them is its *home*, and a strand that is home to none is freed.
struct Strand {
  Sequence sequence;
  int stream = 0;
  std::vector<Entry> entries{};  // By position in the sequence, which is not llama.cpp's position.
  std::int32_t homed = 0;
  bool in_use = false;     // By the batch in hand.
  bool spare = false;      // Made of leftovers, which no query has seen since.
  bool unsettled = false;  // Just spliced.
  bool overlong = false;   // Some layers hold the tokens of a failed batch, after the entries.
  std::uint16_t tag = 0;   // Tells it from the others in a saved state.

  [[nodiscard]] std::int32_t size() const { return static_cast<std::int32_t>(entries.size()); }
};

}  // namespace tightkv::llama
