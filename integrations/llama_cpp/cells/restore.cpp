#include "cells/restore.h"

#include <algorithm>
#include <cstring>

#include "common/errors.h"

namespace tightkv::llama {
namespace {

detail::system::Mapping room_for(std::size_t bytes) {
  return {bytes, bytes >= detail::system::kHugePageBytes};
}

}  // namespace

Restore::Restore(const Cache& cache, const Labels& labels, CellTable& table)
    : cache_(cache),
      labels_(labels),
      table_(table),
      parts_(parts_of(cache)),
      incoming_(parts_.size()) {}

void Restore::extend_first_tensor(Part part, Cell first, Cell stop, const std::byte* rows) {
  Incoming& incoming = incoming_[number_of(cache_, part)];
  const std::size_t held = incoming.tokens * row_bytes(part);
  const std::size_t more = (stop - first) * row_bytes(part);
  if (held + more > incoming.rows.size()) {
    detail::system::Mapping larger = room_for(2 * held + more);
    std::copy_n(incoming.rows.data(), held, larger.data());
    incoming.rows = std::move(larger);
  }
  std::memcpy(incoming.rows.data() + held, rows, more);
  for (Cell cell = first; part == Part{} && cell < stop; ++cell) {
    table_.reserve(cell);
    cells_.push_back(cell);
  }
  incoming.tokens = cells_.size();
}

/// A restore that failed in its first tensor may have left cells before those of this one.
void Restore::close_first_tensor(Cell first_of_next) {
  first_tensor_open_ = false;
  const auto start = std::find(cells_.rbegin(), cells_.rend(), first_of_next);
  if (start == cells_.rend() || start + 1 == cells_.rend()) return;
  const std::ptrdiff_t stale = cells_.rend() - start - 1;
  cells_.erase(cells_.begin(), cells_.begin() + stale);
  for (std::size_t number = 0; number < first_parts(); ++number) {
    Incoming& incoming = incoming_[number];
    const std::size_t bytes = row_bytes(parts_[number]);
    incoming.tokens = cells_.size();
    std::memmove(incoming.rows.data(), incoming.rows.data() + stale * bytes,
                 incoming.tokens * bytes);
  }
}

bool Restore::can_import(Part part) const {
  return arrival_ &&
         (part.side == kKeys || incoming_[number_of(cache_, {part.layer, kKeys})].imported);
}

Arrival* Restore::write(Part part, Cell first, Cell stop, const std::byte* rows) {
  const auto number = static_cast<std::size_t>(number_of(cache_, part));
  if (number < first_parts()) {
    extend_first_tensor(part, first, stop, rows);
    // With no other tensor to show where its ranges end, each is a restore of its own.
    return number + 1 == parts_.size() ? import_whole_parts() : nullptr;
  }
  if (first_tensor_open_) close_first_tensor(first);
  Incoming& incoming = incoming_[number];
  const auto count = static_cast<std::size_t>(stop - first);
  for (std::size_t i = 0; i < count; ++i) {
    if (incoming.tokens + i < cells_.size() &&
        cells_[incoming.tokens + i] == first + static_cast<Cell>(i))
      continue;
    detail::refuse("cell ", first + i, " is written in some layers only; restore a whole state");
  }
  const std::size_t bytes = row_bytes(part);
  if (count == cells_.size() && can_import(part)) {
    arrival_->add(part, [&](Part, std::size_t token) {
      return reinterpret_cast<const std::uint16_t*>(rows + token * bytes);
    });  // NOLINT(*-optional-access)
    incoming.imported = true;
    ++parts_imported_;
  } else {
    if (incoming.tokens == 0) incoming.rows = room_for(cells_.size() * bytes);
    std::memcpy(incoming.rows.data() + incoming.tokens * bytes, rows, count * bytes);
  }
  incoming.tokens += count;
  return incoming.tokens == cells_.size() ? import_whole_parts() : nullptr;
}

Arrival* Restore::import_whole_parts() {
  const auto is_whole = [&](const Incoming& part) { return part.tokens == cells_.size(); };
  if (!std::all_of(incoming_.begin(), incoming_.begin() + labels_.parts(), is_whole))
    return nullptr;
  const Arrival::RowOf row_of = [&](Part part, std::size_t number) {
    return reinterpret_cast<const std::uint16_t*>(incoming_[number_of(cache_, part)].rows.data() +
                                                  number * row_bytes(part));
  };
  Arrival& arrival =
      arrival_ ? *arrival_
               : arrival_.emplace(cache_, labels_, table_, cells_, Origin::kRestored, row_of);
  for (const Part part : parts_) {
    Incoming& incoming = incoming_[number_of(cache_, part)];
    if (incoming.imported || !is_whole(incoming) || !can_import(part)) continue;
    arrival.add(part, row_of);
    incoming.rows = {};
    incoming.imported = true;
    ++parts_imported_;
  }
  if (parts_imported_ != parts_.size()) return nullptr;
  arrival.finish();
  return &arrival;
}

}  // namespace tightkv::llama
