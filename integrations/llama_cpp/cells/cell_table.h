#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <vector>

#include "cells/strand.h"

namespace tightkv::llama {

/// How a token that is in llama.cpp's own tensors came there, which says how far it may be rounded.
enum class Origin : std::uint8_t {
  kComputed,  // By a graph. It has never been rounded.
  kRestored,  // From a saved state, whose marks may bring its pages back.
  kExposed,   // It may have been rounded, and its marks cannot be trusted.
};

struct CellState {
  Stamp stamp = kEmpty;
  Strand* home = nullptr;
  /// Its entry at home. With no home, it is its row of the batch, or the number of its restore.
  std::int32_t index = 0;
  Token token;
  Origin origin = Origin::kComputed;
  bool not_finite = false;  // The pages hold zeros for a row of it, and what sees it must be NaN.
  bool unshifted = false;   // llama.cpp has moved it, and the shift of its keys has failed so far.
  bool restored = false;    // Its pages were made from a saved state.
  bool moved = false;       // A shift has changed its keys since they came.
};

/// Which token each cell holds. Cells that have never been used cost no memory and no time.
class CellTable {
 public:
  CellTable(int streams, Cell cells_per_stream);

  [[nodiscard]] Cell size() const { return streams() * cells_per_stream_; }
  [[nodiscard]] int streams() const { return static_cast<int>(ends_.size()); }
  [[nodiscard]] Cell cells_per_stream() const { return cells_per_stream_; }
  [[nodiscard]] int stream_of(Cell cell) const { return cell / cells_per_stream_; }
  [[nodiscard]] Cell begin_of(int stream) const { return stream * cells_per_stream_; }
  /// No later cell of the stream holds a token.
  [[nodiscard]] Cell end_of(int stream) const { return ends_[stream]; }

  [[nodiscard]] std::int64_t tokens() const { return tokens_; }
  [[nodiscard]] std::int64_t tokens_forgotten() const { return forgotten_; }
  [[nodiscard]] std::int64_t restored() const { return restored_; }
  [[nodiscard]] bool all_finite() const { return not_finite_ == 0; }

  [[nodiscard]] const CellState& operator[](Cell cell) const {
    const Chunk* chunk = chunks_[cell >> kChunkBits].get();
    return chunk != nullptr ? (*chunk)[cell & (kChunkCells - 1)] : kUnused;
  }

  [[nodiscard]] bool live(const Entry& entry) const {
    return (*this)[entry.cell].stamp == entry.stamp;
  }

  /// Calls `visit(cell)` for each that holds a token.
  template <class Visit>
  void for_each_token(const Visit& visit) const {
    for (int stream = 0; stream < streams(); ++stream) {
      for (Cell cell = begin_of(stream); cell < end_of(stream); ++cell) {
        if ((*this)[cell].stamp != kEmpty) visit(cell);
      }
    }
  }

  /// The only call that allocates. It must come before the cell is filled.
  void reserve(Cell cell);

  /// Gives the cell a new token, with no home.
  CellState& fill(Cell cell, Token token) noexcept;

  /// For a cell that holds a token. What is counted changes by the other calls.
  CellState& edit(Cell cell) noexcept {
    return (*chunks_[cell >> kChunkBits])[cell & (kChunkCells - 1)];
  }

  void set_home(Cell cell, Strand* home, std::int32_t index) noexcept;
  void set_not_finite(Cell cell) noexcept;
  void set_restored(Cell cell) noexcept;
  void forget(Cell first, Cell stop) noexcept;

  /// Gives an empty stream the tokens of another, with their stamps and no homes.
  void copy_stream(int from, int to);

 private:
  static constexpr int kChunkBits = 10;
  static constexpr Cell kChunkCells = 1 << kChunkBits;
  using Chunk = std::array<CellState, kChunkCells>;
  static const CellState kUnused;

  void empty(Cell cell) noexcept;

  Cell cells_per_stream_;
  std::vector<Cell> ends_;
  std::vector<std::unique_ptr<Chunk>> chunks_;
  Stamp newest_ = kEmpty;
  std::int64_t tokens_ = 0;
  std::int64_t forgotten_ = 0;
  std::int64_t not_finite_ = 0;
  std::int64_t restored_ = 0;
};

}  // namespace tightkv::llama
