#pragma once

#include <cstddef>
#include <map>
#include <vector>

#include "cells/layer_pools.h"
#include "cells/strand.h"

namespace tightkv::llama {

/// Decodes cells from pages into float16 rows. It is good until the strands or the cells change.
class PageReader {
 public:
  PageReader(const Strands& strands, const CellTable& cells, const LayerPools& pools);

  /// The cells [first, stop) are all in strands.
  void read(Part part, Cell first, Cell stop, std::byte* out);

 private:
  struct Place {
    const Strand* strand = nullptr;
    std::size_t entry = 0;

    [[nodiscard]] std::int32_t position() const { return strand->entries[entry].position; }
  };

  /// Rows decoded before they are asked for. Slots that take turns interleave their cells, and
  /// without this each of those would cost a whole page.
  struct ReadAhead {
    Part part;
    std::int32_t start = 0;
    std::int32_t stop = 0;
    std::vector<std::byte> rows;
  };

  void decode(Part part, const Place& from, std::int64_t tokens, std::byte* out) const;
  const std::byte* read_ahead(Part part, const Place& place);

  const CellTable& cells_;
  const LayerPools& pools_;
  std::vector<Place> places_;  // By cell.
  std::map<const Strand*, ReadAhead> ahead_;
};

}  // namespace tightkv::llama
