#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <vector>

#include "cells/cell.h"
#include "storage/prefix/named/entry.h"

namespace tightkv::llama {

using detail::Name;

struct NamedCell {
  Name name{};  // Zeros if its token is no model's work on a whole prefix, or is not known to be.
  Name parent{};
  std::int32_t depth = 0;  // How many tokens came before it.

  [[nodiscard]] bool named() const { return name != Name{}; }
};

/// The name of the token in each cell of a cache, or of the last token in each recurrent state.
class CellNames {
 public:
  [[nodiscard]] const NamedCell& operator[](Cell cell) const {
    const std::size_t chunk = static_cast<std::size_t>(cell) / kChunkCells;
    return chunk < chunks_.size() && chunks_[chunk] ? (*chunks_[chunk])[cell % kChunkCells]
                                                    : kUnnamed;
  }

  void set(Cell cell, const NamedCell& named) {
    const std::size_t chunk = static_cast<std::size_t>(cell) / kChunkCells;
    if (chunk >= chunks_.size()) chunks_.resize(chunk + 1);
    if (!chunks_[chunk]) chunks_[chunk] = std::make_unique<Chunk>();
    (*chunks_[chunk])[cell % kChunkCells] = named;
  }

  void forget(Cell cell) noexcept {
    if ((*this)[cell].named()) (*chunks_[cell / kChunkCells])[cell % kChunkCells] = {};
  }

  void forget_all() noexcept { chunks_.clear(); }

 private:
  static constexpr Cell kChunkCells = 1024;
  using Chunk = std::array<NamedCell, kChunkCells>;
  static const NamedCell kUnnamed;

  std::vector<std::unique_ptr<Chunk>> chunks_;
};

inline const NamedCell CellNames::kUnnamed{};

}  // namespace tightkv::llama
