#include "cells/page_reader.h"

#include <cstring>

namespace tightkv::llama {
namespace {

constexpr int kRowsAhead = 256;

}  // namespace

PageReader::PageReader(const Strands& strands, const CellTable& cells, const LayerPools& pools)
    : cells_(cells), pools_(pools), places_(cells.size()) {
  for (const Strand& strand : strands) {
    for (std::size_t i = 0; i < strand.entries.size(); ++i) {
      if (strand.entries[i].live(cells)) places_[strand.entries[i].cell] = {&strand, i};
    }
  }
}

void PageReader::read(Part part, Cell first, Cell stop, std::byte* out) {
  const std::size_t row_bytes = cells_.row_bytes(part);
  while (first < stop) {
    const Place& place = places_[first];
    Cell count = 1;
    while (first + count < stop && places_[first + count].strand == place.strand &&
           places_[first + count].position() == place.position() + count) {
      ++count;
    }
    if (count >= kRowsAhead) {
      decode(part, place, count, out);
    } else {
      for (Cell i = 0; i < count; ++i) {
        std::memcpy(out + i * row_bytes, read_ahead(part, places_[first + i]), row_bytes);
      }
    }
    first += count;
    out += count * row_bytes;
  }
}

void PageReader::decode(Part part, const Place& from, std::int64_t tokens, std::byte* out) const {
  std::array<std::optional<MutableTensor>, 2> sides;
  sides[part.side] = pools_.tensor<void>(part, out, tokens);
  from.strand->sequence(part.layer).read_range(0, from.position(), sides[kKeys], sides[kValues]);
}

const std::byte* PageReader::read_ahead(Part part, const Place& place) {
  ReadAhead& ahead = ahead_[place.strand];
  const std::int32_t position = place.position();
  if (ahead.part != part || position < ahead.start || position >= ahead.stop) {
    const std::span<const Entry> rest = std::span(place.strand->entries).subspan(place.entry);
    int count = 1;
    while (count < kRowsAhead && count < std::ssize(rest) &&
           rest[count].position == position + count) {
      ++count;
    }
    ahead.stop = 0;
    ahead.rows.resize(count * cells_.row_bytes(part));
    decode(part, place, count, ahead.rows.data());
    ahead.part = part;
    ahead.start = position;
    ahead.stop = position + count;
  }
  return ahead.rows.data() + (position - ahead.start) * cells_.row_bytes(part);
}

}  // namespace tightkv::llama
