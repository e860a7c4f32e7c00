#include "cells/row_reader.h"

#include <algorithm>
#include <new>

#include "common/executor.h"
#include "formats/page.h"
#include "rows/export.h"

namespace tightkv::llama {
namespace {

constexpr std::int32_t kWindowTokens = 2 * detail::kPageTokens;

/// Where a strand's tokens go, and the labels that they get unless those are null.
template <class Find>
class Targets final : public detail::RowTargets {
 public:
  Targets(const Strand& strand, const CellTable& cells, const Labels* labels, int part,
          const Find& find)
      : strand_(strand), cells_(cells), labels_(labels), part_(part), find_(find) {}

  [[nodiscard]] std::uint16_t* row(std::int64_t index) const override { return find_(index); }

  void label(std::int64_t index, std::uint16_t* row) const override {
    if (labels_ == nullptr || index >= strand_.size()) return;
    labels_->write(
        {strand_.tag, static_cast<std::int32_t>(index), cells_[strand_.entries[index].cell].token},
        part_, row);
  }

 private:
  const Strand& strand_;
  const CellTable& cells_;
  const Labels* labels_;
  int part_;
  Find find_;
};

template <class Size>
std::size_t largest(const Cache& cache, const Size& size) {
  std::size_t most = 0;
  for (const Part part : parts_of(cache)) most = std::max<std::size_t>(most, size(cache, part));
  return most;
}

std::size_t scratch_bytes(const Cache& cache, Part part) {
  return detail::export_scratch_bytes(heads_of(cache, part), dim_of(cache, part));
}

}  // namespace

RowReader::RowReader(const Cache& cache, const CellTable& cells, Strands& strands,
                     const Labels& labels)
    : cache_(cache),
      cells_(cells),
      strands_(strands),
      labels_(labels),
      reserve_(largest(cache, scratch_bytes)),
      window_rows_(kWindowTokens * largest(cache, row_size)) {}

void RowReader::start() noexcept {
  window_ = {};
  std::uint16_t tag = 0;
  for (Strand& strand : strands_) strand.tag = tag++;
}

bool RowReader::read(Part part, Cell first, Cell stop, bool save, std::uint16_t* out) noexcept try {
  try {
    decode(part, first, stop, save, out);
  } catch (const std::bad_alloc&) {
    const detail::ThreadsForCall alone(1);
    reserve_.lend_to([&] { decode(part, first, stop, save, out); });
  }
  return true;
} catch (const std::exception&) {
  return false;
}

template <class Find>
void RowReader::export_range(const Strand& strand, Part part, std::int64_t start, std::int64_t stop,
                             bool save, const Find& find) const {
  const int number = number_of(cache_, part);
  const Labels* labels = save && number < labels_.parts() ? &labels_ : nullptr;
  detail::export_rows(strand.sequence, part.layer, core_side(part.side), {start, stop},
                      save ? labels_.set_aside() : 0,
                      Targets(strand, cells_, labels, number, find));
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
  export_range(strand, part, range.start, range.stop, save, [&](std::int64_t index) {
    return is_wanted(index) ? out + (strand.entries[index].cell - first) * size : nullptr;
  });
}

const std::uint16_t* RowReader::row_in_window(const CellState& cell, Part part, bool save) {
  const std::size_t size = row_size(cache_, part);
  const std::int32_t start = cell.index / kWindowTokens * kWindowTokens;
  const auto row = [&](std::int64_t index) { return &window_rows_[(index - start) * size]; };
  if (window_.strand != cell.home || window_.part != part || window_.save != save ||
      window_.start != start) {
    window_ = {};
    export_range(
        *cell.home, part, start,
        std::min<std::int64_t>(start + kWindowTokens, cell.home->sequence.length(part.layer)), save,
        row);
    window_ = {cell.home, part, save, start};
  }
  return row(cell.index);
}

}  // namespace tightkv::llama
