#include "cells/saved_strands.h"

#include <algorithm>
#include <unordered_map>

#include "common/arithmetic.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

namespace tightkv::llama {
namespace {

using Digest = RowDigests::Digest;
using CellsByDigest = std::unordered_multimap<Digest, Cell>;

constexpr Cell kCellsPerTask = 1024;
constexpr std::size_t kMostSaved = 64;

// Lets a tiny cache, whose open pages outweigh its tokens, keep a few strands too.
constexpr std::size_t kSlackBytes = std::size_t{4} << 20;

std::ptrdiff_t count_in(const CellsByDigest& cells, const std::vector<Digest>& digests) {
  return std::count_if(digests.begin(), digests.end(),
                       [&](Digest digest) { return cells.contains(digest); });
}

}  // namespace

RowDigests::RowDigests(const CellTable& cells, const ParallelFor& parallel_for)
    : cells_(cells),
      executor_(std::nullopt, parallel_for),
      sums_(cells.size()),
      parts_(cells.size()) {}

void RowDigests::add(Part part, Cell first, Cell stop, const std::byte* rows) {
  const int index = part.side * cells_.layers() + part.layer;
  const std::size_t row_bytes = cells_.row_bytes(part);
  executor_.run(detail::ceil_div(stop - first, kCellsPerTask), [&](std::size_t task) {
    const Cell begin = first + static_cast<Cell>(task) * kCellsPerTask;
    for (Cell cell = begin; cell < std::min(stop, begin + kCellsPerTask); ++cell) {
      if (parts_[cell] != index) continue;
      // A seed would make XXH3 derive a secret for each row.
      const std::array<Digest, 2> chain{index == 0 ? 0 : sums_[cell],
                                        XXH3_64bits(rows + (cell - first) * row_bytes, row_bytes)};
      sums_[cell] = XXH3_64bits(chain.data(), sizeof(chain));
    }
  });
  for (Cell cell = first; cell < stop; ++cell) {
    if (parts_[cell] != index) continue;
    begun_ += index == 0 ? 1 : 0;
    finished_ += ++parts_[cell] == all_parts() ? 1 : 0;
  }
}

void RowDigests::clear() noexcept {
  if (empty()) return;
  std::fill(parts_.begin(), parts_.end(), 0);
  begun_ = finished_ = 0;
}

void SavedStrands::remember(const Strands& strands, const CellTable& cells,
                            const RowDigests& digests) {
  const auto digest_of = [&](const Entry& entry) {
    return entry.live(cells) ? digests.of(entry.cell) : RowDigests::kNone;
  };
  // Strands may share a prefix. The one that holds most of what was saved is the slot's own.
  std::vector<std::pair<std::ptrdiff_t, const Strand*>> ranked;
  for (const Strand& strand : strands) {
    ranked.emplace_back(
        std::count_if(strand.entries.begin(), strand.entries.end(),
                      [&](const Entry& entry) { return digest_of(entry) != RowDigests::kNone; }),
        &strand);
  }
  std::stable_sort(ranked.begin(), ranked.end(),
                   [](const auto& a, const auto& b) { return a.first < b.first; });

  std::vector<bool> covered(cells.size());
  for (auto rank = ranked.rbegin(); rank != ranked.rend() && rank->first != 0; ++rank) {
    std::vector<Digest> of_entries;
    of_entries.reserve(rank->second->entries.size());
    bool needed = false;
    for (const Entry& entry : rank->second->entries) {
      of_entries.push_back(digest_of(entry));
      if (of_entries.back() == RowDigests::kNone || covered[entry.cell]) continue;
      needed = covered[entry.cell] = true;
    }
    if (!needed) continue;
    std::erase_if(saved_, [&](const Saved& saved) { return saved.digests == of_entries; });
    saved_.push_back({rank->second->fork(), std::move(of_entries)});
    if (saved_.size() > kMostSaved) saved_.pop_front();
  }
}

void SavedStrands::relink(Strands& strands, CellTable& cells, const RowDigests& digests) {
  if (saved_.empty()) return;
  CellsByDigest restored;
  for (Cell cell = 0; cell < cells.size(); ++cell) {
    if (digests.of(cell) != RowDigests::kNone) restored.emplace(digests.of(cell), cell);
  }
  CellsByDigest unlinked = restored;
  while (!unlinked.empty()) {
    const Saved* best = nullptr;
    std::ptrdiff_t most = 1;
    for (const Saved& saved : saved_) {
      const std::ptrdiff_t count = count_in(unlinked, saved.digests);
      if (count < most) continue;
      most = count;
      best = &saved;
    }
    if (best == nullptr) return;

    std::vector<bool> taken(cells.size());
    Strand& strand = strands.emplace_back(best->strand.fork());
    for (std::size_t i = 0; i < strand.entries.size(); ++i) {
      Entry& entry = strand.entries[i];
      // A cell that is linked already is one that two of the restored sequences share.
      const auto fresh = unlinked.find(best->digests[i]);
      const auto any = restored.find(best->digests[i]);
      entry.stamp = Entry::kNoCell;
      if (any == restored.end()) continue;
      const Cell cell = fresh != unlinked.end() ? fresh->second : any->second;
      if (fresh != unlinked.end()) unlinked.erase(fresh);
      if (taken[cell]) continue;
      taken[cell] = true;
      entry = {cell, entry.position, cells.stamp(cell)};
      strand.stream = cell / cells.cells_per_stream();
      cells.unstage(cell);
    }
  }
}

void SavedStrands::make_room(const CellTable& cells, const LayerPools& pools) {
  while (!saved_.empty() && pools.bytes() > cells.float16_bytes() + kSlackBytes) saved_.pop_front();
}

}  // namespace tightkv::llama
