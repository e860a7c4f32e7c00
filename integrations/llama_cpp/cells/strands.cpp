#include "cells/strands.h"

#include <algorithm>
#include <map>
#include <new>
#include <utility>

#include "cache/splice.h"
#include "formats/page.h"

namespace tightkv::llama {
namespace {

/// Looking for dead entries reads every strand, so it waits for so many tokens to be forgotten.
constexpr std::int64_t kForgottenBetweenLooks = 16;

/// Each of these may hold a whole page for a single token.
constexpr std::size_t kMostShortSpares = 4;

template <class Keep>
std::vector<Span> spans_where(Strand& strand, std::int32_t start, const Keep& keep) {
  std::vector<Span> spans;
  for (std::int32_t index = start; index < strand.size(); ++index) {
    if (!keep(strand.entries[index])) continue;
    if (spans.empty() || spans.back().stop != index) spans.push_back({&strand, index, index});
    ++spans.back().stop;
  }
  return spans;
}

bool at_home(const CellTable& cells, const Strand& strand, const Entry& entry) {
  return cells.live(entry) && cells[entry.cell].home == &strand;
}

}  // namespace

Strands::~Strands() {
  cells_.for_each_token([&](Cell cell) {
    if (cells_[cell].home != nullptr) cells_.set_home(cell, nullptr, 0);
  });
}

Strand& Strands::start(int stream) { return list_.emplace_back(Strand{cache_.sequence(), stream}); }

Strand& Strands::splice(int stream, std::span<const Span> spans) {
  std::vector<detail::Piece> pieces;
  std::vector<Entry> entries;
  for (const auto& [strand, start, stop] : spans) {
    pieces.push_back({&strand->sequence, start, stop});
    entries.insert(entries.end(), strand->entries.begin() + start, strand->entries.begin() + stop);
  }
  Strand& made =
      list_.emplace_back(Strand{detail::splice(cache_, pieces), stream, std::move(entries)});
  made.unsettled = true;
  std::int32_t index = 0;
  for (const Span& span : spans) {
    for (const std::int32_t stop = index + span.stop - span.start; index < stop; ++index) {
      const Entry& entry = made.entries[index];
      if (at_home(cells_, *span.strand, entry)) cells_.set_home(entry.cell, &made, index);
    }
  }
  return made;
}

void Strands::set_aside(Strand& strand, std::int32_t start) {
  const std::vector<Span> spans = spans_where(
      strand, start, [&](const Entry& entry) { return at_home(cells_, strand, entry); });
  if (!spans.empty()) splice(strand.stream, spans).spare = true;
}

void Strands::cut(Strand& strand, std::int32_t size) {
  if (size == strand.size() && !strand.overlong) return;
  set_aside(strand, size);
  strand.sequence.truncate(size);
  strand.entries.resize(size);
  strand.overlong = false;
}

void Strands::copy_stream(int from, int to) {
  // The copies keep their stamps, so no earlier copy's entries may remain.
  free_unhomed();
  std::list<Strand> copies;
  const Cell offset = cells_.begin_of(to) - cells_.begin_of(from);
  for (const Strand& strand : list_) {
    if (strand.stream != from) continue;
    Strand& copy = copies.emplace_back(Strand{strand.sequence.fork(), to, strand.entries});
    copy.spare = strand.spare;
    copy.overlong = strand.overlong;
    for (Entry& entry : copy.entries) entry.cell += offset;
  }
  cells_.copy_stream(from, to);
  auto copy = copies.begin();
  for (const Strand& strand : list_) {
    if (strand.stream != from) continue;
    for (std::int32_t index = 0; index < strand.size(); ++index) {
      if (at_home(cells_, strand, strand.entries[index]))
        cells_.set_home(copy->entries[index].cell, &*copy, index);
    }
    ++copy;
  }
  add(copies);
}

void Strands::free_unhomed() noexcept {
  list_.remove_if([](const Strand& strand) { return strand.homed == 0 && !strand.in_use; });
}

void Strands::settle() noexcept {
  free_unhomed();
  for (Strand& strand : list_) {
    if (std::exchange(strand.unsettled, false)) detail::settle(strand.sequence);
  }
}

void Strands::drop_dead(Strand& strand, bool all) {
  const std::vector<Span> spans =
      spans_where(strand, 0, [&](const Entry& entry) { return cells_.live(entry); });
  std::int32_t dead = strand.size();
  for (const Span& span : spans) dead -= span.stop - span.start;
  const std::int32_t many =
      std::min(std::max(detail::kPageTokens, strand.size() / 32), strand.size() / 2);
  if (dead < (all ? 1 : many)) return;
  if (spans.size() == 1 && spans.front().start == 0) return cut(strand, spans.front().stop);
  splice(strand.stream, spans).spare = true;
}

void Strands::merge_short_spares() {
  std::map<int, std::vector<Span>> by_stream;
  for (Strand& strand : list_) {
    if (strand.spare && strand.homed != 0 && strand.size() < detail::kPageTokens) {
      by_stream[strand.stream].push_back({&strand, 0, strand.size()});
    }
  }
  for (const auto& [stream, spares] : by_stream) {
    if (spares.size() <= kMostShortSpares) continue;
    std::vector<Span> spans;
    for (const Span& spare : spares) {
      const auto own = spans_where(*spare.strand, 0, [&](const Entry& entry) {
        return at_home(cells_, *spare.strand, entry);
      });
      spans.insert(spans.end(), own.begin(), own.end());
    }
    splice(stream, spans).spare = true;
  }
}

void Strands::tidy(bool all) noexcept {
  free_unhomed();
  try {
    if (all || cells_.tokens_forgotten() - forgotten_at_last_look_ >= kForgottenBetweenLooks) {
      forgotten_at_last_look_ = cells_.tokens_forgotten();
      for (Strand& strand : list_) {
        if (strand.homed != strand.size()) drop_dead(strand, all);
      }
    }
    merge_short_spares();
  } catch (const std::bad_alloc&) {
    // The strands are right as they are.
  }
  settle();
}

}  // namespace tightkv::llama
