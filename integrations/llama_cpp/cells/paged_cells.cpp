#include "cells/paged_cells.h"

#include <algorithm>
#include <bit>
#include <map>
#include <tuple>
#include <utility>

#include "cache/own_memory.h"
#include "cache/splice.h"
#include "cells/token_rows.h"

namespace tightkv::llama {
namespace {

constexpr std::uint16_t kHalfNaN = 0x7e00;

std::vector<std::span<std::byte>> ranges_of(const std::vector<LayerRows>& tensors, Cell cells) {
  std::vector<std::span<std::byte>> ranges;
  for (const LayerRows& layer : tensors) {
    for (const Rows& rows : layer) {
      if (rows.row_bytes != 0) ranges.emplace_back(rows.data, rows.of(cells));
    }
  }
  std::sort(ranges.begin(), ranges.end(), [](auto a, auto b) { return a.data() < b.data(); });
  return ranges;
}

Cache cache_in(Slabs& slabs, CacheOptions options) {
  options.allocator = slabs.allocator();
  options.policy = Policy{.name = "keydiff"};  // Nothing is evicted, and it tracks nothing.
  try {
    return Cache(options);
  } catch (const std::invalid_argument& refusal) {
    throw Unservable("no pages can be made for them", refusal.what());
  } catch (const std::filesystem::filesystem_error&) {  // A store may be read-only.
    options.page_folder.clear();
    return Cache(options);
  }
}

}  // namespace

PagedCells::PagedCells(const CacheOptions& options, ServedTensors& tensors, CellTable& cells,
                       Restored& restored)
    : tensors_(tensors),
      cells_(cells),
      restored_(restored),
      slabs_(ranges_of(tensors.tensors(), cells.size())),
      cache_(cache_in(slabs_, options)),
      strands_(cache_, cells),
      labels_(cache_, tensors.carry_marks()),
      reader_(cache_, cells, strands_, labels_),
      staging_(cache_),
      excerpts_(cache_) {
  detail::allow_discarding(cache_);
  for (int layer = 0; layer < layers_of(cache_); ++layer) {
    detail::set_query_form(
        cache_, layer,
        {is_latent(cache_) ? dim_of(cache_, {layer, kValues}) : 0, tensors.layer(layer).mixed});
  }
  take_tokens();
  slabs_.take_ranges();
}

void PagedCells::take_tokens() {
  std::map<std::tuple<int, Origin, std::int32_t>, std::vector<Cell>>
      groups;  // By stream, origin and restore.
  cells_.for_each_token([&](Cell cell) {
    const CellState& state = cells_[cell];
    groups[{cells_.stream_of(cell), state.origin,
            state.origin == Origin::kRestored ? state.index : 0}]
        .push_back(cell);
  });
  std::list<Arrival> arrivals;
  for (auto& [key, group] : groups) {
    const std::vector<Cell>& cells = group;
    std::sort(group.begin(), group.end(),
              [&](Cell a, Cell b) { return cells_[a].stamp < cells_[b].stamp; });
    std::vector<detail::system::Mapping> gathered(parts_of(cache_).size());
    const Arrival::RowOf row_of = [&](Part part, std::size_t number) -> const std::uint16_t* {
      if (tensors_.is_plain(part)) {
        return reinterpret_cast<const std::uint16_t*>(
            tensors_.tensors()[part.layer][part.side].of(cells[number]));
      }
      detail::system::Mapping& rows = gathered[number_of(cache_, part)];
      const std::size_t size = row_size(cache_, part);
      if (rows.size() == 0) {
        rows = {sizeof(std::uint16_t) * size * cells.size(), false};
        tensors_.gather(part, cells, reinterpret_cast<std::uint16_t*>(rows.data()));
      }
      return reinterpret_cast<const std::uint16_t*>(rows.data()) + number * size;
    };
    Arrival& arrival =
        arrivals.emplace_back(cache_, labels_, cells_, cells, std::get<Origin>(key), row_of);
    for (const Part part : parts_of(cache_)) {
      arrival.add(part, row_of);
      gathered[number_of(cache_, part)] = {};
    }
    arrival.finish();
  }
  for (Arrival& arrival : arrivals) arrival.commit(cells_, strands_, restored_);
}

void PagedCells::end_batch() noexcept {
  try {
    if (batch_ && batch_->fully_written()) batch_->flush();
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
    // Its tokens are forgotten, so a decode that needs them fails, and says why.
  }
  batch_.reset();
}

void PagedCells::begin_change() noexcept {
  end_batch();
  end_restore();
  restore_failed_ = saving_ = false;
  ++changes_;
}

void PagedCells::end_restore() noexcept {
  restore_.reset();
  slabs_.keep_freed(false);
}

Batch& PagedCells::begin_batch(std::span<const NewToken> tokens) {
  begin_change();
  tensors_.rest();
  return batch_.emplace(tokens, cache_, cells_, strands_, staging_);
}

void PagedCells::stage(Part tensor, Tensor rows, std::span<const std::uint8_t> wanted) {
  if (is_latent(cache_)) {
    const Part latent{tensor.layer, kValues};
    rows.shape[2] = dim_of(cache_, latent);
    staging_.add(latent, rows, wanted);
    rows.data = detail::row_of(rows, 0, 0) + rows.shape[2] * detail::size_of(rows.dtype);
  }
  rows.shape[2] = static_cast<std::int64_t>(row_size(cache_, tensor));  // It may be padded.
  staging_.add(tensor, rows, wanted);
  if (tensor.side != kKeys) return;
  const MutableTensor keys = staging_.rows(tensor);
  for (std::int64_t token = 0; token < keys.shape[0]; ++token)
    detail::hadamard(numbers_of(keys, token), tensors_.layer(tensor.layer).mixed);
}

void PagedCells::end_piece() {
  if (!batch_) return;
  // With a plan, the last layer's attention may yet come.
  if (!batch_->planned() && batch_->fully_written()) batch_->flush();
  if (batch_->complete()) batch_.reset();
}

void PagedCells::forget(Cell first, Cell stop) noexcept {
  begin_change();
  tensors_.forget(first, stop);
  cells_.forget(first, stop);
  strands_.tidy(false);
}

bool PagedCells::read(Part part, Cell first, Cell stop, Reading reading, std::byte* out) noexcept {
  // In the midst of a batch, it is a tool that watches the graph.
  const bool save = reading == Reading::kToSave && (!batch_ || batch_->fully_written());
  if (save && !saving_) {
    begin_change();
    strands_.tidy(true);  // A page that lacks a dead token could not be found again.
  }
  if (!std::exchange(saving_, save) || !save) reader_.start();
  auto* halves = reinterpret_cast<std::uint16_t*>(out);
  const std::size_t size = row_size(cache_, part);
  if (!reader_.read(part, first, stop, save, halves)) {
    std::fill_n(halves, (stop - first) * size, kHalfNaN);
    return false;
  }
  bool whole = true;
  for (Cell cell = first; cell < stop; ++cell) {
    const CellState& state = cells_[cell];
    if (state.home != nullptr && !state.not_finite) continue;
    whole = whole && (state.not_finite || !save);
    std::fill_n(halves + (cell - first) * size, size, save || state.not_finite ? kHalfNaN : 0);
  }
  if (batch_) read_staged(part, first, stop, halves);
  return whole;
}

/// A layer that the batch has not reached has zeros for its tokens.
void PagedCells::read_staged(Part part, Cell first, Cell stop, std::uint16_t* out) noexcept {
  const std::span<const Cell> written = batch_->written();  // NOLINT(*-optional-access)
  const std::size_t size = row_size(cache_, part);
  for (std::int64_t row = 0; row < std::ssize(written); ++row) {
    if (written[row] < first || written[row] >= stop) continue;
    std::uint16_t* to = out + (written[row] - first) * size;
    const CellState& state = cells_[written[row]];
    if (staging_.has(part)) {
      const std::span<const float> numbers = numbers_of(staging_.rows(part), row);
      std::transform(numbers.begin(), numbers.end(), to, detail::to_float16);
    } else if (state.home != nullptr && state.index >= state.home->sequence.length(part.layer)) {
      std::fill_n(to, size, 0);
    }
  }
}

void PagedCells::restore(Part part, Cell first, Cell stop, const std::byte* rows) {
  if (part != Part{} && !restore_) return;
  try {
    if (part == Part{}) {
      if (!restore_ || !restore_->in_first_tensor()) {
        begin_change();
        restore_.emplace(cache_, labels_, cells_);
        slabs_.keep_freed(true);
      }
      cells_.forget(first, stop);
    } else if (restore_->in_first_tensor()) {
      strands_.tidy(false);
    }
    if (Arrival* arrival = restore_->write(part, first, stop, rows)) {
      arrival->commit(cells_, strands_, restored_);
      end_restore();
    }
  } catch (...) {
    end_restore();
    restore_failed_ = true;
    throw;
  }
}

std::optional<detail::Piece> PagedCells::piece_of(std::span<const Cell> cells) {
  end_batch();
  const CellState& last = cells_[cells.back()];
  const std::int64_t start = last.index + 1 - std::ssize(cells);
  if (last.home == nullptr || start < 0) return std::nullopt;
  for (std::size_t i = 0; i < cells.size(); ++i) {
    const Entry& entry = last.home->entries[start + i];
    if (entry.cell != cells[i] || !cells_.live(entry) || cells_[entry.cell].not_finite)
      return std::nullopt;
  }
  return detail::Piece{&last.home->sequence, start, last.index + 1};
}

void PagedCells::append(std::span<const Cell> held, std::span<const NewToken> tokens,
                        std::vector<detail::Piece> pieces, int again) {
  begin_change();
  for (const NewToken& token : tokens) cells_.forget(token.cell, token.cell + 1);
  for (const NewToken& token : tokens) cells_.reserve(token.cell);
  const auto is_sound = [&](Cell cell) {
    return cells_[cell].home != nullptr && !cells_[cell].unshifted && !cells_[cell].not_finite;
  };
  if (!std::all_of(held.begin(), held.end(), is_sound))
    throw std::runtime_error("the tokens before them are lost");
  strands_.tidy(false);
  Run run;
  run.held.assign(held.begin(), held.end());
  Strand& strand =
      *plan_append(std::move(run), cells_.stream_of(tokens.front().cell), strands_, cells_).strand;
  strand.in_use = false;
  strand.entries.reserve(std::bit_ceil(strand.entries.size() + tokens.size()));
  const bool replaces =
      std::equal(held.end() - again, held.end(), strand.entries.end() - again,
                 [](Cell cell, const Entry& entry) { return cell == entry.cell; });
  if (!replaces) pieces.front().start += again;
  detail::extend(strand.sequence, strand.size() - (replaces ? again : 0), pieces);
  for (const auto& [cell, token] : tokens) {
    strand.entries.push_back({cell, cells_.fill(cell, token).stamp});
    cells_.set_home(cell, &strand, strand.size() - 1);
  }
  strand.unsettled = true;
  strands_.settle();
}

void PagedCells::copy_stream(int from, int to) {
  forget(cells_.begin_of(to), cells_.begin_of(to + 1));
  tensors_.copy_stream(from, to);
  strands_.copy_stream(from, to);
}

std::optional<KeyShift> PagedCells::prepare_shift(std::span<const LayerShift> layers,
                                                  std::span<const std::int32_t> by_cell) {
  begin_change();
  strands_.tidy(false);
  return KeyShift::prepare(layers, by_cell, cache_, strands_, cells_);
}

}  // namespace tightkv::llama
