#include "cells/row_reader.h"

#include <algorithm>
#include <new>

#include "common/executor.h"
#include "formats/page.h"
#include "rows/export.h"

namespace tightkv::llama {
namespace {

constexpr std::int32_t kWindowTokens = 2 * detail::kPageTokens;

template <class Find>
struct Targets final : detail::RowTargets {
  explicit Targets(const Find& own) : find(own) {}
  [[nodiscard]] std::uint16_t* row(std::int64_t position) const override { return find(position); }

  Find find;
};

template <class Size>
std::size_t largest(const Cache& cache, const Size& size) {
  std::size_t most = 0;
  for (const Part part : parts_of(cache)) most = std::max<std::size_t>(most, size(cache, part));
  return most;
}

/// `export_rows` takes a page as floats and as halves, and the kernels a little more.
std::size_t scratch_bytes(const Cache& cache) {
  return 16 * std::size_t{detail::kPageTokens} * (largest(cache, dim_of) + 64);
}

}  // namespace

RowReader::RowReader(const Cache& cache, const CellTable& cells, Strands& strands,
                     const Labels& labels)
    : cache_(cache),
      cells_(cells),
      strands_(strands),
      labels_(labels),
      reserve_(scratch_bytes(cache)),
      window_rows_(kWindowTokens * largest(cache, row_size)) {}

void RowReader::start() noexcept {
  window_ = {};
  std::uint16_t tag = 0;
  for (Strand& strand : strands_) strand.tag = tag++;
}

void RowReader::read(Part part, Cell first, Cell stop, bool save, std::uint16_t* out) noexcept {
  try {
    decode(part, first, stop, save, out);
  } catch (const std::bad_alloc&) {
    const detail::ThreadsForCall alone(1);
    reserve_.lend_to([&] { decode(part, first, stop, save, out); });
  }
  if (!save || number_of(cache_, part) >= labels_.parts()) return;
  for (Cell cell = first; cell < stop; ++cell, out += row_size(cache_, part)) {
    const CellState& state = cells_[cell];
    if (state.home != nullptr)
      labels_.write({state.home->tag, state.index, state.token}, part, out);
  }
}

void RowReader::decode(Part part, Cell first, Cell stop, bool save, std::uint16_t* out) {
  if (stop - first >= kWindowTokens) {
    for (const Strand& strand : strands_) decode_from(strand, part, first, stop, save, out);
    return;
  }
  const std::size_t size = row_size(cache_, part);
  for (Cell cell = first; cell < stop; ++cell, out += size) {
    const CellState& state = cells_[cell];
    if (state.home == nullptr || state.index >= state.home->sequence.length(part.layer)) continue;
    std::copy_n(row_in_window(state, part, save), size, out);
  }
}

void RowReader::decode_from(const Strand& strand, Part part, Cell first, Cell stop, bool save,
                            std::uint16_t* out) {
  if (strand.stream < cells_.stream_of(first) || strand.stream > cells_.stream_of(stop - 1)) return;
  const auto is_wanted = [&](std::int64_t index) {
    const Entry& entry = strand.entries[index];
    return entry.cell >= first && entry.cell < stop && cells_.live(entry) &&
           cells_[entry.cell].home == &strand;
  };
  detail::PositionRange range{
      0, std::min<std::int64_t>(strand.size(), strand.sequence.length(part.layer))};
  while (range.start < range.stop && !is_wanted(range.start)) ++range.start;
  while (range.start < range.stop && !is_wanted(range.stop - 1)) --range.stop;
  if (range.size() == 0) return;
  const std::size_t size = row_size(cache_, part);
  detail::export_rows(strand.sequence, part.layer, core_side(part.side), range,
                      save ? labels_.set_aside() : 0, Targets([&](std::int64_t index) {
                        return is_wanted(index) ? out + (strand.entries[index].cell - first) * size
                                                : nullptr;
                      }));
}

const std::uint16_t* RowReader::row_in_window(const CellState& cell, Part part, bool save) {
  const std::size_t size = row_size(cache_, part);
  const std::int32_t start = cell.index / kWindowTokens * kWindowTokens;
  const auto row = [&](std::int64_t index) { return &window_rows_[(index - start) * size]; };
  if (window_.strand != cell.home || window_.part != part || window_.save != save ||
      window_.start != start) {
    window_ = {};
    const Sequence& sequence = cell.home->sequence;
    detail::export_rows(
        sequence, part.layer, core_side(part.side),
        {start, std::min<std::int64_t>(start + kWindowTokens, sequence.length(part.layer))},
        save ? labels_.set_aside() : 0, Targets(row));
    window_ = {cell.home, part, save, start};
  }
  return row(cell.index);
}

}  // namespace tightkv::llama
