#include "cells/arrival.h"

#include <algorithm>
#include <tuple>

namespace tightkv::llama {
namespace {

constexpr std::size_t kRowsAhead = 6;

/// For rows that have no label.
detail::Precision precision_for(Origin origin, const Labels& labels) {
  if (origin == Origin::kComputed) return detail::Precision::kFormat;
  return origin == Origin::kRestored ? labels.unlabelled_precision() : detail::Precision::kFloats;
}

}  // namespace

Arrival::Arrival(const Cache& cache, const Labels& labels, const CellTable& table,
                 std::span<const Cell> cells, Origin origin, const RowOf& row_of)
    : stream_(table.stream_of(cells.front())) {
  const std::vector<Part> parts = parts_of(cache);
  std::vector<Labels::Bits> bits(cells.size());
  for (int i = 0; origin == Origin::kRestored && i < labels.parts(); ++i) {
    for (std::size_t number = 0; number < cells.size(); ++number) {
      labels.prefetch(i, row_of(parts[i], std::min(number + kRowsAhead, cells.size() - 1)));
      labels.read(i, row_of(parts[i], number), bits[number]);
    }
  }
  members_.reserve(cells.size());
  for (std::size_t number = 0; number < cells.size(); ++number) {
    std::optional<Label> label;
    if (origin == Origin::kRestored) {
      label = labels.decode(bits[number]);
      ++restored_.tokens;
      if (!label && labels.unlabelled_precision() != detail::Precision::kFormat)
        ++restored_.unlabelled;
    }
    const Cell cell = cells[number];
    members_.push_back(label ? Member{label->strand, label->index, number, cell, label->token}
                             : Member{-1, 0, number, cell, table[cell].token});
  }
  std::sort(members_.begin(), members_.end(), [](const Member& a, const Member& b) {
    return std::tie(a.strand, a.index, a.number) < std::tie(b.strand, b.index, b.number);
  });
  for (auto first = members_.begin(); first != members_.end();) {
    const auto end = std::find_if(first, members_.end(), [&](const Member& member) {
      return member.strand != first->strand;
    });
    const std::span<const Member> members(first, end);
    groups_.push_back({members,
                       {cache, members.size(), first->strand < 0 ? 0 : labels.set_aside(),
                        precision_for(origin, labels)}});
    first = end;
  }
}

void Arrival::add(Part part, const RowOf& row_of) {
  std::vector<const std::uint16_t*> rows;
  for (Group& group : groups_) {
    rows.resize(group.members.size());
    for (std::size_t i = 0; i < rows.size(); ++i) rows[i] = row_of(part, group.members[i].number);
    group.importer.add(part.layer, core_side(part.side), rows);
  }
}

void Arrival::finish() {
  for (Group& group : groups_) {
    Strand& strand = made_.emplace_back(Strand{group.importer.finish(), stream_});
    strand.entries.reserve(group.members.size());
    strand.spare = true;
  }
}

void Arrival::commit(CellTable& table, Strands& strands, Restored& restored) noexcept {
  auto strand = made_.begin();
  for (const Group& group : groups_) {
    for (const Member& member : group.members) {
      const std::int32_t index = strand->size();
      const bool finite = group.importer.finite(index) && !table[member.cell].not_finite;
      strand->entries.push_back({member.cell, table.fill(member.cell, member.token).stamp});
      table.set_home(member.cell, &*strand, index);
      if (restored_.tokens != 0) table.set_restored(member.cell);
      if (!finite) table.set_not_finite(member.cell);
    }
    ++strand;
  }
  strands.add(made_);
  restored.tokens += restored_.tokens;
  restored.unlabelled += restored_.unlabelled;
}

}  // namespace tightkv::llama
