#include "store/saved_names.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "common/limits.h"

namespace tightkv::llama {

void SavedNames::abandon() noexcept {
  transfer_ = Transfer::kNone;
  in_first_tensor_ = false;
  cells_ = {};
  order_.clear();
  hashed_.clear();
}

/// Returns false if the rows are no part of such a transfer.
bool SavedNames::add(Transfer transfer, const Rows& rows, CellNames& names,
                     detail::NamedStore& store) {
  if (rows.in_first_tensor && (transfer_ != transfer || !in_first_tensor_)) {
    settle(names, store);
    transfer_ = transfer;
  }
  in_first_tensor_ = rows.in_first_tensor;
  if (transfer_ != transfer || (rows.hashed && rows.bytes.empty())) return false;
  if (!rows.hashed) return true;
  const auto [place, is_new] = order_.try_emplace(rows.tensor, hashed_.size());
  if (is_new) hashed_.emplace_back();
  Hashed& hashed = hashed_[place->second];
  const std::size_t size = rows.bytes.size() / (rows.stop - rows.first);
  for (Cell cell = rows.first; cell < rows.stop; ++cell) {
    if (rows.in_first_tensor) cells_.push_back(cell);
    if (hashed.rows >= cells_.size() || cells_[hashed.rows++] != cell) return false;
    hashed.digest = detail::digest_of(hashed.digest,
                                      digest(rows.bytes.subspan((cell - rows.first) * size, size)));
  }
  return true;
}

std::optional<Name> SavedNames::name_of_state() const {
  if (hashed_.size() != tensors_) return std::nullopt;
  Name name = detail::digest_of_text("saved state");
  for (const Hashed& hashed : hashed_) {
    if (hashed.rows != cells_.size()) return std::nullopt;
    name = detail::digest_of(name, hashed.digest);
  }
  return name;
}

void SavedNames::note_read(const Rows& rows, CellNames& names, detail::NamedStore& store) noexcept
    try {
  if (tensors_ == 0 || (transfer_ == Transfer::kRestore && !rows.in_first_tensor)) return;
  if (!add(Transfer::kSave, rows, names, store)) return abandon();
  // With one tensor, a save would seem to end with its first range.
  const std::optional<Name> name = in_first_tensor_ ? std::nullopt : name_of_state();
  if (!name) return;
  std::vector<NamedCell> named;
  for (const Cell cell : cells_) named.push_back(names[cell]);
  abandon();
  if (std::none_of(named.begin(), named.end(), [](const NamedCell& cell) { return cell.named(); }))
    return;
  const std::span bytes = std::as_bytes(std::span(named));
  store.put({detail::EntryKind::kRecord, {*name}, {{bytes.begin(), bytes.end()}}, ""});
} catch (const std::exception&) {
  abandon();
}

void SavedNames::note_write(const Rows& rows, CellNames& names,
                            detail::NamedStore& store) noexcept {
  bool restoring = false;
  try {
    restoring = add(Transfer::kRestore, rows, names, store);
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
    // Its tokens get no names.
  }
  if (!restoring) abandon();
  // llama.cpp never changes a value without its key.
  for (Cell cell = rows.first; rows.hashed && cell < rows.stop; ++cell) names.forget(cell);
}

void SavedNames::settle(CellNames& names, detail::NamedStore& store) noexcept try {
  if (transfer_ == Transfer::kNone) return;
  if (tensors_ == 0) tensors_ = hashed_.size();
  const std::optional<Name> name = transfer_ == Transfer::kRestore ? name_of_state() : std::nullopt;
  const std::vector<Cell> cells = std::move(cells_);
  abandon();
  if (!name) return;
  const auto entry = store.find_record(*name).entry;
  if (!entry || entry->blobs.size() != 1 ||
      entry->blobs[0].size() != cells.size() * sizeof(NamedCell))
    return;
  for (std::size_t i = 0; i < cells.size(); ++i) {
    NamedCell named;
    std::memcpy(&named, entry->blobs[0].data() + i * sizeof(NamedCell), sizeof(NamedCell));
    if (named.depth >= 0 && named.depth < detail::kMaxLength) names.set(cells[i], named);
  }
} catch (const std::exception&) {
  abandon();
}

}  // namespace tightkv::llama
