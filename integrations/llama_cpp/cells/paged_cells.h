#pragma once

#include <cstddef>
#include <optional>
#include <span>
#include <vector>

#include "cells/batch.h"
#include "cells/key_shift.h"
#include "cells/restore.h"
#include "cells/row_reader.h"
#include "cells/served_tensors.h"
#include "cells/slabs.h"
#include "storage/prefix/excerpt.h"

namespace tightkv::llama {

/// The tokens of a table of cells, in one Cache. It stands in for some of llama.cpp's tensors, and
/// numbers their layers from 0. Any call but those of a batch ends the batch, and so for a restore.
class PagedCells {
 public:
  /// Takes the tokens that are in the `tensors`, and then their memory. If it throws, both are as
  /// they were. `options` has no allocator.
  PagedCells(const CacheOptions& options, ServedTensors& tensors, CellTable& cells,
             Restored& restored);

  [[nodiscard]] const Cache& cache() const { return cache_; }

  Batch& begin_batch(std::span<const NewToken> tokens);
  /// Null unless one is in hand.
  [[nodiscard]] Batch* batch() { return batch_ ? &*batch_ : nullptr; }

  /// Takes a tensor's new rows as llama.cpp has them. See Staging.
  void stage(Part tensor, Tensor rows, std::span<const std::uint8_t> wanted = {});

  /// Follows each piece of a graph, and ends the batch unless a later piece has more of it.
  void end_piece();
  void abandon_batch() noexcept { batch_.reset(); }

  /// The cells' tokens are gone, and their pages are freed.
  void forget(Cell first, Cell stop) noexcept;

  /// Returns false if a save has met a cell whose token is missing.
  bool read(Part part, Cell first, Cell stop, Reading reading, std::byte* out) noexcept;

  /// It grows whenever rows that were read may have changed.
  [[nodiscard]] std::uint64_t changes() const { return changes_; }

  /// Whether a write to the part would belong to a restore.
  [[nodiscard]] bool takes_rows(Part part) const {
    return part == Part{} || restore_ || restore_failed_;
  }

  /// For such a write. If it throws, the restore's cells stay empty, and its other writes are
  /// ignored.
  void restore(Part part, Cell first, Cell stop, const std::byte* rows);

  [[nodiscard]] const detail::Excerpts& excerpts() const { return excerpts_; }

  /// Where the cells' tokens lie side by side in a sequence, if they do and are all finite. It
  /// holds until the next call that changes anything.
  std::optional<detail::Piece> piece_of(std::span<const Cell> cells);

  /// Gives cells the tokens of the `pieces`, as the sequel of those that are `held`, which are in
  /// order. The pieces start with so many of those `again`, so that no page is left in two halves.
  /// If it throws, the cells are empty.
  void append(std::span<const Cell> held, std::span<const NewToken> tokens,
              std::vector<detail::Piece> pieces, int again);

  /// If it throws, the stream `to` is left empty.
  void copy_stream(int from, int to);

  std::optional<KeyShift> prepare_shift(std::span<const LayerShift> layers,
                                        std::span<const std::int32_t> by_cell);

 private:
  void take_tokens();
  void end_batch() noexcept;
  void end_restore() noexcept;
  void begin_change() noexcept;
  void read_staged(Part part, Cell first, Cell stop, std::uint16_t* out) noexcept;

  ServedTensors& tensors_;
  CellTable& cells_;
  Restored& restored_;
  Slabs slabs_;
  Cache cache_;
  Strands strands_;
  Labels labels_;
  RowReader reader_;
  Staging staging_;
  detail::Excerpts excerpts_;
  std::optional<Batch> batch_;
  std::optional<Restore> restore_;
  bool restore_failed_ = false;
  bool saving_ = false;
  std::uint64_t changes_ = 0;
};

}  // namespace tightkv::llama
