#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "cells/paged_cells.h"

namespace tightkv::llama {

/// Stands in for a table of cells that is written by rows and attended through masks. It
/// knows nothing of ggml, and is not thread-safe.
///
/// Until a graph has described the model, the tokens stay in llama.cpp's own tensors, where ggml
/// computes as it always does. So do those of any layer that is not served.
class CellCache {
 public:
  /// `tensors` are in memory from `system::map`. `settings` has one layer, which all will be like.
  CellCache(std::vector<LayerRows> tensors, int streams, Cell cells_per_stream,
            CacheOptions settings);

  [[nodiscard]] int layers() const { return static_cast<int>(tensors_.size()); }
  [[nodiscard]] const CellTable& cells() const { return cells_; }
  [[nodiscard]] const Restored& restored() const { return restored_; }

  /// Null while every token is in llama.cpp's tensors.
  [[nodiscard]] PagedCells* pages() const { return pages_.get(); }
  [[nodiscard]] bool serves(int layer) const { return pages_ && served_[layer] >= 0; }
  /// The number that `pages()` gives to a layer that it serves.
  [[nodiscard]] int paged_layer(int layer) const { return served_[layer]; }
  [[nodiscard]] const LayerDescription& description_of(int layer) const {
    return served_tensors_->layer(served_[layer]);
  }

  /// All that the layers which are served hold.
  [[nodiscard]] std::size_t bytes() const;

  /// Moves the tokens of the layers that have a shape into pages. Throws Unservable.
  void serve(const ModelDescription& model);

  /// Puts every token back in llama.cpp's tensors, for code that uses them directly. If they are
  /// served again, they stay floats. Both this and `serve` change nothing if they throw.
  void expose();

  /// A batch is about to write these cells.
  void begin_batch(std::span<const NewToken> tokens);

  /// The cells [first, stop) are known to be unused. It may come in the midst of a batch.
  void drop_unused(Cell first, Cell stop) noexcept;

  /// As for PagedCells, from a byte `offset` in the part's tensor. A write that is no restore of
  /// whole rows exposes the cache.
  bool read(Part part, std::size_t offset, std::span<std::byte> out, Reading reading) noexcept;
  void write(Part part, std::size_t offset, std::span<const std::byte> bytes);

  /// llama.cpp zeroes the rows that it has done with.
  void memset(Part part, std::size_t offset, std::size_t bytes, std::byte value);
  void clear() noexcept;

  /// One part of a copy that covers every part, in the order of the layers.
  void copy_stream(Part part, int from, int to);

  /// `layers` have the numbers of llama.cpp's cache, and are served.
  std::optional<KeyShift> prepare_shift(std::vector<LayerShift> layers,
                                        std::span<const std::int32_t> by_cell);
  /// llama.cpp has moved the tokens by `by_cell`, whose keys have followed in `first_layer` and
  /// others. One that `stretches` has changed the keys of all the tokens.
  void note_shift(std::span<const std::int32_t> by_cell, int first_layer,
                  bool stretches = false) noexcept;
  /// They have not. With no `by_cell`, any token may have moved.
  void note_failed_shift(std::span<const std::int32_t> by_cell) noexcept;

 private:
  /// Those that some bytes of a tensor touch.
  struct Cells {
    Cell first;
    Cell stop;
    bool whole;
  };

  [[nodiscard]] const Rows& rows(Part part) const { return tensors_[part.layer][part.side]; }
  [[nodiscard]] Part paged(Part part) const { return {served_[part.layer], part.side}; }
  [[nodiscard]] Cells cells_at(Part part, std::size_t offset, std::size_t bytes) const;
  template <class Visit>
  void for_each_used_range(const Visit& visit) const;
  void leave_pages();
  void zero(Part part, Cell first, Cell stop) noexcept;
  void note_rows_written(Part part, Cell first, Cell stop);

  std::vector<LayerRows> tensors_;
  CacheOptions settings_;
  CellTable cells_;
  Restored restored_;
  std::vector<int> served_;  // By layer; -1 for one that is not.
  std::unique_ptr<ServedTensors> served_tensors_;
  std::unique_ptr<PagedCells> pages_;
  std::int32_t restores_ = 0;  // Into the tensors.
  bool restore_begun_ = false;
  int first_shifted_layer_;
};

}  // namespace tightkv::llama
