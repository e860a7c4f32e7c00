#include "formats/page.h"

#include <algorithm>
#include <cstring>

namespace tightkv::detail {
namespace {

template <class Element>
void copy_column(const std::byte* from, int from_slot, int from_columns, std::byte* to, int to_slot,
                 int to_columns, int rows) {
  const Element* source = reinterpret_cast<const Element*>(from) + from_slot;
  Element* target = reinterpret_cast<Element*>(to) + to_slot;
  for (std::ptrdiff_t row = 0; row < rows; ++row) {
    target[row * to_columns] = source[row * from_columns];
  }
}

void copy_key(const PageView& from, int from_slot, const PageView& to, int to_slot) {
  const SideView& keys = from.keys;
  const int rows = keys.bits != 0 ? keys.width / kGroupCodes * keys.bits : keys.width;
  const bool wide = keys.bits != 0 || size_of(from.dtype) == 4;
  (wide ? copy_column<std::uint32_t> : copy_column<std::uint16_t>)(keys.matrix, from_slot,
                                                                   from.capacity, to.keys.matrix,
                                                                   to_slot, to.capacity, rows);
}

/// The bits that one field of one token takes in a row of words, a word per channel.
struct FieldRow {
  std::uint32_t* words;
  int shift;

  FieldRow(const SideView& values, int slot, const Field& field)
      : words(values.words() +
              std::ptrdiff_t{slot / kGroupCodes * values.bits + field.word} * values.width),
        shift(field.shift + 8 * (slot % kQuadCodes)) {}
};

void copy_value_codes(const SideView& from, int from_slot, const SideView& to, int to_slot) {
  const int width = from.width;
  for (const Field& read : fields_of(from.bits, from_slot % kGroupCodes / kQuadCodes)) {
    for (const Field& write : fields_of(from.bits, to_slot % kGroupCodes / kQuadCodes)) {
      const std::uint32_t mask = read.mask & write.mask;
      if (mask == 0) continue;
      const FieldRow source(from, from_slot, read);
      const FieldRow target(to, to_slot, write);
      for (int channel = 0; channel < width; ++channel) {
        target.words[channel] |= ((source.words[channel] >> source.shift) & mask) << target.shift;
      }
    }
  }
}

void copy_factors(const SideView& from, int from_slot, const SideView& to, int to_slot) {
  if (from.bits == 0) return;
  to.scales[to_slot] = from.scales[from_slot];
  to.gains[to_slot] = from.gains[from_slot];
}

}  // namespace

void copy_token(const PageView& from, int from_slot, const PageView& to, int to_slot) {
  copy_factors(from.keys, from_slot, to.keys, to_slot);
  copy_factors(from.values, from_slot, to.values, to_slot);
  copy_key(from, from_slot, to, to_slot);
  if (from.values.bits != 0) {
    copy_value_codes(from.values, from_slot, to.values, to_slot);
  } else {
    const std::size_t row = static_cast<std::size_t>(from.values.width) * size_of(from.dtype);
    std::memcpy(to.values.matrix + row * to_slot, from.values.matrix + row * from_slot, row);
  }
}

void copy_tokens(const PageView& from, const PageView& to) {
  for (int i = 0; i < from.count; ++i) {
    copy_token(from, from.start + i, to, to.start + i);
    if (to.anchors > 1) to.anchor_ids[to.start + i] = from.anchor_ids[from.start + i];
    if (to.listed) to.positions[to.start + i] = from.position(from.start + i) - to.shift;
  }
}

void store_balance(const PageView& page, const std::int8_t* balance) {
  const int width = page.keys.width;
  std::fill_n(std::copy_n(balance, width, page.keys.balance), round_up(width, 64) - width, 0);
}

void copy_common_parts(const PageView& from, const PageView& to) {
  if (from.balanced) store_balance(to, from.keys.balance);
  const auto copy_anchors = [&](const SideView& source, const SideView& target) {
    if (source.bits != 0) std::copy_n(source.anchors, from.anchors * source.width, target.anchors);
  };
  copy_anchors(from.keys, to.keys);
  copy_anchors(from.values, to.values);
}

}  // namespace tightkv::detail
