#include "cells/served_tensors.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "cells/paged_cells.h"

namespace tightkv::llama {
namespace {

namespace system = detail::system;

constexpr Cell kRowsAtOnce = 4096;
constexpr Cell kRowsPerTask = 32;  // Of one channel, they fill a cache line.
constexpr std::size_t kHalf = sizeof(std::uint16_t);

system::Mapping reserved(std::size_t bytes) {
  if (bytes == 0) return {};
  system::Mapping memory(bytes, false);
  system::prefer_huge_pages(memory.data(), memory.size(), false);
  return memory;
}

}  // namespace

ServedTensors::ServedTensors(std::vector<LayerRows> tensors, ModelDescription layers,
                             const CellTable& cells, const CacheOptions& settings)
    : tensors_(std::move(tensors)),
      layers_(std::move(layers)),
      cells_(cells),
      executor_(settings.threads, settings.parallel_for) {
  std::size_t image_row_bytes = 0;
  for (std::size_t layer = 0; layer < tensors_.size(); ++layer) {
    const LayerShape& shape = *layers_[layer].shape;  // NOLINT(*-optional-access)
    for (const Side side : {kKeys, kValues}) {
      if (side == kValues && shape.latent) continue;
      const Rows& rows = tensors_[layer][side];
      const Served& tensor = served_.emplace_back(Served{rows,
                                                         {rows, side, shape, layers_[layer].mixed},
                                                         side == kValues && shape.by_channel,
                                                         {}});
      remainder_bytes_ += tensor.form.remainder_bytes();
      one_row_.resize(std::max(one_row_.size(), rows.row_bytes));
      if (tensor.by_channel) image_row_bytes = std::max(image_row_bytes, rows.row_bytes);
      if (tensor.form.changes_nothing() && !tensor.by_channel) continue;
      room_row_bytes_ = std::max(
          room_row_bytes_, kHalf * (tensor.form.size_of(kKeys) + tensor.form.size_of(kValues)));
    }
  }
  room_ = reserved(2 * room_row_bytes_ * std::min(kRowsAtOnce, cells.size()));
  image_ = reserved(image_row_bytes * cells.size());
  in_image_.resize(image_row_bytes != 0 ? cells.size() : 0);
  remainders_ = reserved(remainder_bytes_ * cells.size());
  std::byte* next = remainders_.data();
  for (Served& tensor : served_)
    tensor.remainders = std::exchange(next, next + tensor.form.remainder_bytes() * cells.size());
}

std::size_t ServedTensors::index_of(Part tensor) const {
  return served_.size() == tensors_.size() ? tensor.layer : 2 * tensor.layer + tensor.side;
}

bool ServedTensors::is_plain(Part part) const {
  const Served& tensor = served_[index_of(part)];
  return tensor.form.changes_nothing() && !tensor.by_channel;
}

RowForm::Halves ServedTensors::halves(const Served& tensor, std::size_t row) const {
  auto* keys = reinterpret_cast<std::uint16_t*>(room_.data());
  std::uint16_t* values = keys + std::min(kRowsAtOnce, cells_.size()) * tensor.form.size_of(kKeys);
  return {keys + row * tensor.form.size_of(kKeys), values + row * tensor.form.size_of(kValues)};
}

std::byte* ServedTensors::whole_rows() const {
  return room_.data() + room_row_bytes_ * std::min(kRowsAtOnce, cells_.size());
}

ServedTensors::Place ServedTensors::place_of(const Served& tensor, std::size_t offset) const {
  const std::size_t in_stream = cells_.cells_per_stream();
  const std::size_t line = offset / kHalf / in_stream;
  const std::size_t channels = tensor.rows.row_bytes / kHalf;
  return {line % channels,
          static_cast<Cell>(line / channels * in_stream + offset / kHalf % in_stream)};
}

/// Calls `visit(from, to)` on several threads, for ranges that cover the cells.
template <class Visit>
void ServedTensors::for_each_range(Cell first, Cell stop, const Visit& visit) const noexcept {
  const auto task = [&](std::size_t index) {
    const Cell from = first + static_cast<Cell>(index) * kRowsPerTask;
    visit(from, std::min(from + kRowsPerTask, stop));
  };
  const std::size_t tasks = detail::ceil_div(stop - first, kRowsPerTask);
  try {
    executor_.run_if(tasks > 4, tasks, task);
  } catch (const std::exception&) {  // No thread could be had.
    for (std::size_t index = 0; index < tasks; ++index) task(index);
  }
}

/// Calls `visit(number by channel, the same in rows)`, for cells of one stream.
template <class Visit>
void ServedTensors::for_each_number(const Served& tensor, std::byte* by_channel, Cell first,
                                    Cell stop, std::byte* rows, const Visit& visit) const noexcept {
  const std::size_t size = tensor.form.size_of(kValues);
  const Cell begin = cells_.begin_of(cells_.stream_of(first));
  auto* line = reinterpret_cast<std::uint16_t*>(by_channel + begin * tensor.rows.row_bytes);
  auto* numbers = reinterpret_cast<std::uint16_t*>(rows);
  for (std::size_t channel = 0; channel < size; ++channel, line += cells_.cells_per_stream()) {
    for (Cell cell = first; cell < stop; ++cell)
      visit(line[cell - begin], numbers[(cell - first) * size + channel]);
  }
}

void ServedTensors::gather(Part part, std::span<const Cell> cells, std::uint16_t* out) {
  const Served& tensor = served(part);
  const std::size_t size = tensor.form.size_of(part.side);
  room_used_ = true;
  for (std::size_t done = 0; done < cells.size(); done += kRowsAtOnce) {
    const auto count = static_cast<Cell>(std::min<std::size_t>(kRowsAtOnce, cells.size() - done));
    for_each_range(0, count, [&](Cell from, Cell to) {
      for (Cell i = from; i < to; ++i) {
        const Cell cell = cells[done + i];
        std::byte* row = tensor.rows.of(cell);
        if (tensor.by_channel) {
          row = whole_rows() + i * tensor.form.row_bytes();
          for_each_number(tensor, tensor.rows.data, cell, cell + 1, row,
                          [](std::uint16_t stored, std::uint16_t& number) { number = stored; });
        }
        RowForm::Halves rows = halves(tensor, i);
        rows[part.side] = out + (done + i) * size;
        tensor.form.decode(row, rows, tensor.remainder(cell));
      }
    });
  }
}

bool ServedTensors::read_rows(PagedCells& pages, Part name, Cell first, Cell stop, Reading reading,
                              std::byte* out) noexcept {
  const Served& tensor = served(name);
  const RowForm& form = tensor.form;
  if (form.changes_nothing()) return pages.read(name, first, stop, reading, out);
  room_used_ = true;
  bool whole = true;
  for (Cell start = first; start < stop; start += kRowsAtOnce) {
    const Cell end = std::min(start + kRowsAtOnce, stop);
    for (const Side side : form.sides()) {
      whole &= pages.read({name.layer, side}, start, end, reading,
                          reinterpret_cast<std::byte*>(halves(tensor, 0)[side]));
    }
    for_each_range(start, end, [&](Cell from, Cell to) {
      for (Cell cell = from; cell < to; ++cell) {
        const bool as_it_came =
            cells_[cell].restored && !(name.side == kKeys && cells_[cell].moved);
        form.encode(halves(tensor, cell - start), as_it_came ? tensor.remainder(cell) : nullptr,
                    out + (cell - first) * form.row_bytes());
      }
    });
  }
  return whole;
}

bool ServedTensors::read_by_channel(PagedCells& pages, Part name, std::size_t offset,
                                    std::span<std::byte> out, Reading reading) noexcept {
  const Served& tensor = served(name);
  if (imaged_ != name || imaged_at_ != pages.changes() || reading != Reading::kToSave)
    std::fill(in_image_.begin(), in_image_.end(), false);
  room_used_ = true;
  auto [channel, first] = place_of(tensor, offset);
  Cell stop = first + static_cast<Cell>(detail::ceil_div(offset % kHalf + out.size(), kHalf));
  const Place last = place_of(tensor, offset + out.size() - 1);
  if (last.channel != channel || last.cell + 1 != stop) {
    first = cells_.begin_of(cells_.stream_of(first));
    stop = cells_.begin_of(cells_.stream_of(last.cell) + 1);
  }
  bool whole = true;
  // Every later channel is asked for the cells that the first was.
  const bool known = channel != 0 && in_image_[first] && in_image_[stop - 1];
  for (Cell start = first, end = 0; !known && start < stop; start = end) {
    end = std::min({start + kRowsAtOnce, stop, cells_.begin_of(cells_.stream_of(start) + 1)});
    whole &= read_rows(pages, name, start, end, reading, whole_rows());
    for_each_range(start, end, [&](Cell from, Cell to) {
      for_each_number(tensor, image_.data(), from, to,
                      whole_rows() + (from - start) * tensor.form.row_bytes(),
                      [](std::uint16_t& stored, std::uint16_t number) { stored = number; });
    });
    std::fill(in_image_.begin() + start, in_image_.begin() + end, true);
  }
  imaged_ = reading == Reading::kToSave ? std::optional(name) : std::nullopt;
  imaged_at_ = pages.changes();
  std::copy_n(image_.data() + offset, out.size(), out.data());
  return whole;
}

bool ServedTensors::read(PagedCells& pages, Part name, std::size_t offset, std::span<std::byte> out,
                         Reading reading) noexcept {
  if (out.empty()) return true;
  if (served(name).by_channel) return read_by_channel(pages, name, offset, out, reading);
  const std::size_t row = served(name).rows.row_bytes;
  const auto first = static_cast<Cell>(offset / row);
  const auto stop = static_cast<Cell>(detail::ceil_div(offset + out.size(), row));
  if (offset % row == 0 && out.size() % row == 0)
    return read_rows(pages, name, first, stop, reading, out.data());
  bool whole = true;
  for (Cell cell = first; cell < stop; ++cell) {
    whole &= read_rows(pages, name, cell, cell + 1, reading, one_row_.data());
    const std::size_t skipped = cell == first ? offset % row : 0;
    const std::size_t taken = std::min(row - skipped, out.size());
    std::copy_n(one_row_.data() + skipped, taken, out.data());
    out = out.subspan(taken);
  }
  return whole;
}

bool ServedTensors::restore_rows(PagedCells& pages, Part name, Cell first, Cell stop,
                                 const std::byte* rows) {
  const Served& tensor = served(name);
  const RowForm& form = tensor.form;
  if (!pages.takes_rows(name)) return false;
  if (form.changes_nothing()) return pages.restore(name, first, stop, rows), true;
  room_used_ = true;
  for (Cell start = first; start < stop; start += kRowsAtOnce) {
    const Cell end = std::min(start + kRowsAtOnce, stop);
    for_each_range(start, end, [&](Cell from, Cell to) {
      for (Cell cell = from; cell < to; ++cell)
        form.decode(rows + (cell - first) * form.row_bytes(), halves(tensor, cell - start),
                    tensor.remainder(cell));
    });
    for (const Side side : form.sides()) {
      pages.restore({name.layer, side}, start, end,
                    reinterpret_cast<std::byte*>(halves(tensor, 0)[side]));
    }
  }
  return true;
}

bool ServedTensors::restore_by_channel(PagedCells& pages, Part name, std::size_t offset,
                                       std::span<const std::byte> bytes) {
  const Served& tensor = served(name);
  const auto [channel, first] = place_of(tensor, offset);
  const Cell stop = first + static_cast<Cell>(bytes.size() / kHalf);
  if (!pages.takes_rows(name) || (offset | bytes.size()) % kHalf != 0 ||
      stop > cells_.begin_of(cells_.stream_of(first) + 1))
    return false;
  room_used_ = true;
  imaged_.reset();
  std::copy(bytes.begin(), bytes.end(), image_.data() + offset);
  if (channel + 1 != tensor.form.size_of(kValues)) return true;
  for (Cell start = first; start < stop; start += kRowsAtOnce) {
    const Cell end = std::min(start + kRowsAtOnce, stop);
    for_each_range(start, end, [&](Cell from, Cell to) {
      for_each_number(tensor, image_.data(), from, to,
                      whole_rows() + (from - start) * tensor.form.row_bytes(),
                      [](std::uint16_t stored, std::uint16_t& number) { number = stored; });
    });
    restore_rows(pages, name, start, end, whole_rows());
  }
  return true;
}

bool ServedTensors::restore(PagedCells& pages, Part name, std::size_t offset,
                            std::span<const std::byte> bytes) {
  if (served(name).by_channel) return restore_by_channel(pages, name, offset, bytes);
  const std::size_t row = served(name).rows.row_bytes;
  return offset % row == 0 && bytes.size() % row == 0 &&
         restore_rows(pages, name, static_cast<Cell>(offset / row),
                      static_cast<Cell>((offset + bytes.size()) / row), bytes.data());
}

void ServedTensors::copy_stream(int from, int to) noexcept {
  if (remainder_bytes() == 0) return;
  for (const Served& tensor : served_) {
    for (Cell cell = cells_.begin_of(from); cell < cells_.end_of(from); ++cell) {
      if (!cells_[cell].restored) continue;
      std::copy_n(tensor.remainder(cell), tensor.form.remainder_bytes(),
                  tensor.remainder(cell - cells_.begin_of(from) + cells_.begin_of(to)));
    }
  }
}

void ServedTensors::forget(Cell first, Cell stop) noexcept {
  if (carry_marks() || first >= stop) return;
  stop = std::min(stop, cells_.end_of(cells_.stream_of(stop - 1)));
  for (std::size_t i = 0; first < stop && i < served_.size(); ++i) {
    system::discard(served_[i].remainder(first),
                    (stop - first) * served_[i].form.remainder_bytes());
  }
}

void ServedTensors::rest() noexcept {
  if (!std::exchange(room_used_, false)) return;
  imaged_.reset();
  system::discard(room_.data(), room_.size());
  system::discard(image_.data(), image_.size());
}

}  // namespace tightkv::llama
