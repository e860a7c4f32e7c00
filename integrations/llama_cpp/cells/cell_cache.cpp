#include "cells/cell_cache.h"

#include <cstring>
#include <functional>
#include <new>

#include "cells/planner.h"

namespace tightkv::llama {

CellCache::CellCache(CellTable cells, const PageSettings& settings)
    : cells_(std::move(cells)),
      pools_(cells_.layers(), settings),
      read_(cells_, settings.parallel_for),
      written_(cells_, settings.parallel_for) {}

void CellCache::serve(int layer, const LayerShape& shape) {
  if (pools_.serves(layer)) {
    if (pools_.shape(layer) == shape) return;
    throw Unservable("a layer is attended with heads of two sizes");
  }
  // The strands so far lack the layer, and so must start again.
  if (settled_batches_ != 0) {
    stage_everything();
    saved_.forget();
  }
  pools_.add(layer, shape);
}

void CellCache::begin_change() noexcept {
  end_batch();
  reader_.reset();
  copied_streams_.reset();
  if (read_.empty()) return;
  try {
    saved_.remember(strands_, cells_, read_);
  } catch (const std::bad_alloc&) {
    saved_.forget();  // That frees memory, and costs a restore no more than encoding again.
  }
  read_.clear();
}

void CellCache::overwrite(std::span<const Cell> cells) {
  begin_change();
  written_.clear();
  for (const Cell cell : cells) cells_.overwrite(cell);
}

void CellCache::forget(Cell first, Cell stop) noexcept {
  begin_change();
  written_.clear();
  cells_.forget(first, stop);
  if (stop - first == cells_.size()) strands_.clear();
}

void CellCache::plan(std::span<const Mask> masks, std::span<const Cell> written) {
  begin_change();
  written_.clear();
  std::vector<Run> runs = find_runs(masks, written);
  tidy(strands_, cells_);
  saved_.make_room(cells_, pools_);

  Planner planner(strands_, cells_);
  std::vector<Step> steps;
  steps.reserve(runs.size());
  for (Run& run : runs) steps.push_back(planner.plan(std::move(run)));
  batches_with_holes_ = planner.left_holes() ? batches_with_holes_ + 1 : 0;
  if (batches_with_holes_ >= kMostSlides) throw sliding_window();
  stage_appended(steps);
  batch_.emplace(std::move(steps), cells_, pools_);
}

/// A run may see cells of several strands, and then those of all but one are encoded again.
void CellCache::stage_appended(std::span<const Step> steps) {
  std::optional<PageReader> reader;
  for (const Step& step : steps) {
    for (const Cell cell : step.appended) {
      if (cells_.staged(cell)) continue;
      stage(cell, cell + 1, reader ? *reader : reader.emplace(strands_, cells_, pools_));
    }
  }
}

void CellCache::stage(Cell first, Cell stop, PageReader& reader) {
  const auto paged_only = [&](Cell cell) { return cells_.paged_only(cell); };
  for_each_range(first, stop, paged_only, [&](Cell begin, Cell end) {
    for (const int layer : pools_.layers()) {
      for (const Part part : {Part{layer, kKeys}, Part{layer, kValues}}) {
        reader.read(part, begin, end, cells_.row(part, begin));
      }
    }
    for (Cell cell = begin; cell < end; ++cell) cells_.stage(cell);
  });
}

std::optional<MaskId> CellCache::add_mask(std::span<const Mask> masks) {
  return batch_ ? batch_->add_mask(find_runs(masks, {})) : std::nullopt;
}

void CellCache::attend(int layer, MaskId mask, const Tensor& q, const MutableTensor& out,
                       const AttendOptions& options) {
  if (!batch_) throw std::logic_error("a layer attends before its batch is planned");
  batch_->attend(layer, mask, q, out, options);
  // During the first batch, more layers may yet ask to be served.
  if (settled_batches_ != 0 || std::ssize(pools_.layers()) == cells_.layers()) settle();
}

void CellCache::settle() noexcept {
  if (!batch_ || batch_->settled() || !batch_->complete()) return;
  batch_->settle();
  ++settled_batches_;
  cells_.give_back(pools_.layers());
}

void CellCache::end_batch() noexcept {
  settle();
  batch_.reset();
}

void CellCache::read(Part part, Cell first, Cell stop, std::byte* out) {
  end_batch();
  const std::size_t row_bytes = cells_.row_bytes(part);
  const auto in_pages = [&](Cell cell) {
    return pools_.serves(part.layer) && cells_.paged_only(cell);
  };
  for_each_range(first, stop, in_pages, [&](Cell begin, Cell end) {
    PageReader& reader = reader_ ? *reader_ : reader_.emplace(strands_, cells_, pools_);
    reader.read(part, begin, end, out + (begin - first) * row_bytes);
  });
  for_each_range(first, stop, std::not_fn(in_pages), [&](Cell begin, Cell end) {
    std::memcpy(out + (begin - first) * row_bytes, cells_.row(part, begin),
                (end - begin) * row_bytes);
  });
  read_.add(part, first, stop, out);
}

void CellCache::write(Part part, Cell first, Cell stop, const std::byte* rows) {
  begin_change();
  const bool starts_cells = part == Part{0, kKeys};
  if (starts_cells && last_written_ != part) written_.clear();
  last_written_ = part;
  for (Cell cell = first; cell < stop; ++cell) {
    if (!starts_cells && cells_.paged_only(cell)) stage_everything();
    cells_.overwrite(cell);
  }
  std::memcpy(cells_.row(part, first), rows, (stop - first) * cells_.row_bytes(part));
  written_.add(part, first, stop, rows);
  if (!written_.finished()) return;
  try {
    saved_.relink(strands_, cells_, written_);
    tidy(strands_, cells_);
  } catch (const std::bad_alloc&) {
    saved_.forget();  // Whatever was not linked is still staged.
  }
  written_.clear();
  cells_.give_back(pools_.layers());
}

void CellCache::copy_stream(Part part, int from, int to) {
  if (copied_streams_ != std::pair(from, to)) share_stream(from, to);
  const Cell first = from * cells_.cells_per_stream();
  const Cell offset = (to - from) * cells_.cells_per_stream();
  const auto in_rows = [&](Cell cell) {
    return pools_.serves(part.layer) ? cells_.staged(cell) : cells_.stamp(cell) != kEmpty;
  };
  for_each_range(first, first + cells_.cells_per_stream(), in_rows, [&](Cell begin, Cell end) {
    std::memcpy(cells_.row(part, begin + offset), cells_.row(part, begin),
                (end - begin) * cells_.row_bytes(part));
  });
}

void CellCache::share_stream(int from, int to) {
  const Cell size = cells_.cells_per_stream();
  const Cell offset = (to - from) * size;
  forget(to * size, (to + 1) * size);
  strands_.remove_if([&](const Strand& strand) { return strand.stream == to; });
  Strands copies;
  for (const Strand& strand : strands_) {
    if (strand.stream != from) continue;
    Strand& copy = copies.emplace_back(strand.fork());
    copy.stream = to;
    for (Entry& entry : copy.entries) {
      entry = entry.live(cells_) ? Entry{entry.cell + offset, entry.position, entry.stamp}
                                 : Entry{.position = entry.position};
    }
  }
  strands_.splice(strands_.end(), copies);
  for (Cell cell = from * size; cell < (from + 1) * size; ++cell) cells_.share(cell, cell + offset);
  copied_streams_ = {from, to};
}

void CellCache::shift(const KeyShift& shift) {
  begin_change();
  batches_with_holes_ = 0;  // The next hole is this shift's, and no sign of a window.
  try {
    shift.apply(strands_, cells_, pools_);
  } catch (...) {
    forget(0, cells_.size());
    throw;
  }
}

void CellCache::stage_everything() {
  begin_change();
  if (!strands_.empty()) {
    PageReader reader(strands_, cells_, pools_);
    stage(0, cells_.size(), reader);
    strands_.clear();
  }
  // The code may write to cells that were empty.
  for (Cell cell = 0; cell < cells_.size(); ++cell) {
    if (cells_.stamp(cell) == kEmpty) cells_.overwrite(cell);
  }
}

}  // namespace tightkv::llama
