#pragma once

#include <cstddef>
#include <optional>
#include <span>
#include <vector>

#include "cells/batch.h"
#include "cells/key_shift.h"
#include "cells/page_reader.h"
#include "cells/saved_strands.h"

namespace tightkv::llama {

/// Stands in for a table of float16 cells that is written by rows and attended through masks, and
/// keeps the tokens in tightkv's sequences. It knows nothing of ggml. Not thread-safe.
///
/// A batch is `overwrite`, `plan`, then `attend` in each layer once its rows are staged. Any other
/// call ends it. If it had not reached every layer, its tokens simply stay staged.
class CellCache {
 public:
  CellCache(CellTable cells, const PageSettings& settings);
  CellCache(const CellCache&) = delete;
  CellCache& operator=(const CellCache&) = delete;

  [[nodiscard]] const CellTable& cells() const { return cells_; }
  [[nodiscard]] const LayerPools& pools() const { return pools_; }

  /// Serves the layer from now on; until then its rows stay staged. Throws Unservable.
  void serve(int layer, const LayerShape& shape);

  /// New tokens are about to be staged in these cells.
  void overwrite(std::span<const Cell> cells);

  /// The cells [first, stop) are known to be unused.
  void forget(Cell first, Cell stop) noexcept;

  /// `written` is as for `find_runs`. Throws Unservable.
  void plan(std::span<const Mask> masks, std::span<const Cell> written);
  [[nodiscard]] bool planned() const { return batch_.has_value(); }
  /// Nothing, unless the planned batch can serve these masks too.
  std::optional<MaskId> add_mask(std::span<const Mask> masks);
  void attend(int layer, MaskId mask, const Tensor& q, const MutableTensor& out,
              const AttendOptions& options);
  void end_batch() noexcept;
  void abandon_batch() noexcept { batch_.reset(); }

  /// How many batches have reached every layer.
  [[nodiscard]] std::int64_t settled_batches() const { return settled_batches_; }

  /// Copies rows out and in, as saving and restoring do. A restore starts with the first layer's
  /// keys, and writes every part of its cells.
  void read(Part part, Cell first, Cell stop, std::byte* out);
  void write(Part part, Cell first, Cell stop, const std::byte* rows);

  /// One part of a copy that covers every part. If it throws, the stream `to` is left empty.
  void copy_stream(Part part, int from, int to);

  /// The shift must fit the pools. If it throws, every cell is left empty.
  void shift(const KeyShift& shift);

  /// Puts every token back in llama.cpp's tensors, for code that reads or writes them directly.
  void stage_everything();

 private:
  /// Comes before any change to the cells or the strands.
  void begin_change() noexcept;
  void settle() noexcept;
  void stage(Cell first, Cell stop, PageReader& reader);
  void stage_appended(std::span<const Step> steps);
  void share_stream(int from, int to);

  CellTable cells_;
  LayerPools pools_;
  Strands strands_;
  SavedStrands saved_;
  std::optional<Batch> batch_;
  std::int64_t settled_batches_ = 0;
  int batches_with_holes_ = 0;  // In a row.

  // What a series of calls of one kind carries from each to the next.
  std::optional<PageReader> reader_;
  RowDigests read_;
  RowDigests written_;
  Part last_written_;
  std::optional<std::pair<int, int>> copied_streams_;
};

}  // namespace tightkv::llama
