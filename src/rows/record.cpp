#include "rows/record.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

#include <bit>
#include <cmath>
#include <limits>

namespace tightkv::detail {
namespace {

constexpr int kWordBits = 16;
constexpr int kMostPlanes = 4;
constexpr std::size_t kHeaderWords = 7;
constexpr std::size_t kChecksumWords = 2;

/// What float16 loses of a number, as a root mean square, when it has one bit fewer.
constexpr double kErrorOfOnePlane = 4e-4;

/// In steps between levels. A code is then wrong once in 16,000, and only by one.
constexpr double kMostErrorForCodes = 0.125;

/// Decoded rows lack their padding's channels, which so many tries make up for.
constexpr int kTriesWithoutPadding = 4;

float from_bfloat16(std::uint16_t bits) { return std::bit_cast<float>(std::uint32_t{bits} << 16); }

/// Whether a group's codes can be told from rows that have lost so many planes.
bool codes_survive(const SideView& side, const Group& group, int planes) {
  constexpr double kPeakToMean = 2.4;  // Of a token's levels.
  double anchor = 0;
  for (int i = 0; i < side.width; ++i) {
    const double channel = from_bfloat16(side.anchors[group.anchor * side.width + i]);
    anchor += channel * channel / side.width;
  }
  return std::all_of(group.slots.begin(), group.slots.begin() + group.count, [&](int slot) {
    const double scale = from_bfloat16(side.scales[slot]);
    const double size =
        std::hypot(static_cast<double>(side.gains[slot]) * kGainUnit * std::sqrt(anchor),
                   scale * middle_code(side.bits) / kPeakToMean);
    return scale == 0 ||
           size * kErrorOfOnePlane * (1 << (planes - 1)) <= kMostErrorForCodes * scale;
  });
}

}  // namespace

struct [[gnu::packed]] Record::Header {
  static constexpr std::uint16_t kBalanced = 1 << 8;
  static constexpr std::uint16_t kMovedApart = 1 << 9;
  static constexpr std::uint16_t kHasChunk = 1 << 10;
  static constexpr int kChunkNumberShift = 11;

  std::uint32_t checksum;
  std::uint16_t flags;  // From the lowest bit: the keys' bits (4), the values' (4), and the above.
  std::int32_t turn;    // Of the last token.
  float stretch;

  static std::uint16_t bits_in(const LaneFormat& format) {
    return format.keys.bits | format.values.bits << 4;
  }
  [[nodiscard]] bool has(std::uint16_t flag) const { return (flags & flag) != 0; }
  [[nodiscard]] bool moved() const { return turn != 0 || stretch != 1 || has(kMovedApart); }
};

Record::Record(const LayerRef& ref, Side side, int set_aside, Scratch& scratch)
    : ref_(ref),
      side_(side),
      format_(side == Side::kKeys ? ref.config.format.keys : ref.config.format.values),
      set_aside_(set_aside),
      rows_{.dim = format_.dim, .width = format_.width} {
  static_assert(sizeof(Header) == sizeof(*words_) * kHeaderWords);
  const std::size_t cells = std::size_t{kPageTokens} * format_.width;
  values_ = scratch.take<float>(cells);
  words_ = scratch.take<std::uint16_t>(cells * kMostPlanes / kWordBits);
  rows_.halves = scratch.take<std::uint16_t>(cells);
  rows_.record = scratch.take<std::uint16_t>(cells * kMostPlanes / kWordBits);
  rows_.digest = scratch.take<std::uint32_t>(format_.width / 2);
}

std::size_t Record::room_for_a_chunk(const LaneFormat& format, int set_aside) {
  std::ptrdiff_t room = std::numeric_limits<int>::max();
  for (const SideFormat& side : {format.keys, format.values}) {
    const auto own = static_cast<std::ptrdiff_t>(kHeaderWords) + (kPageTokens + side.width) * 3 / 2;
    if (side.bits != 0)
      room = std::min(room, kPageTokens * kMostPlanes / kWordBits * (side.dim - set_aside) - own);
  }
  return std::max<std::ptrdiff_t>(room, 0);
}

std::size_t Record::words_needed(const Header& header, int count) const {
  if (format_.bits == 0) return kHeaderWords;
  return kHeaderWords + count + ceil_div(count, 2) + format_.width +
         (header.has(Header::kBalanced) ? format_.width / 2 : 0) +
         (header.has(Header::kMovedApart) ? count : 0) +
         (header.has(Header::kHasChunk) ? room_for_a_chunk(ref_.config.format, set_aside_) : 0);
}

std::size_t Record::capacity(int count, int planes) const {
  return static_cast<std::size_t>(count * planes / kWordBits) * (format_.dim - set_aside_);
}

std::uint32_t Record::checksum(const Header& header, std::size_t words) const {
  XXH64_hash_t hash =
      XXH3_64bits_withSeed(rows_.digest, sizeof(*rows_.digest) * format_.width / 2, rows_.count);
  if (const Rope* rope = ref_.config.rotary(); rope != nullptr && header.moved()) {
    hash = XXH3_64bits_withSeed(rope->inv_freq.data(), sizeof(double) * rope->inv_freq.size(),
                                hash + (rope->interleaved ? 1 : 0));
  }
  return static_cast<std::uint32_t>(XXH3_64bits_withSeed(
      words_ + kChecksumWords, sizeof(*words_) * (words - kChecksumWords), hash));
}

void Record::write_plain(const float* values, int count, std::optional<Mark> mark,
                         std::uint16_t* const* rows) {
  rows_.count = count;
  rows_.planes = 0;
  ref_.runtime.kernels.round_rows(values, rows_);
  for (std::ptrdiff_t i = 0; i < count; ++i) {
    if (rows[i] == nullptr) continue;
    std::copy_n(rows_.halves + i * format_.width, format_.dim, rows[i]);
    if (mark) write_nibble(rows[i], static_cast<unsigned>(*mark));
  }
}

void Record::list_words(const Header& header, const SideView& side, const Group& group) {
  std::memcpy(words_, &header, sizeof header);
  if (side.bits == 0) return;
  std::uint16_t* next = words_ + kHeaderWords;
  auto* gains = reinterpret_cast<std::byte*>(next + group.count);
  for (int i = 0; i < group.count; ++i) {
    next[i] = side.scales[group.slots[i]];
    gains[i] = static_cast<std::byte>(side.gains[group.slots[i]]);
  }
  next += group.count + ceil_div(group.count, 2);
  next = std::copy_n(side.anchors + std::ptrdiff_t{group.anchor} * side.width, side.width, next);
  if (header.has(Header::kBalanced)) {
    std::memcpy(next, side.balance, side.width);
    next += side.width / 2;
  }
  for (int i = 0; header.has(Header::kMovedApart) && i < group.count; ++i) {
    next[i] = static_cast<std::uint16_t>(group.turns.of_token[i] - header.turn);
  }
  if (group.chunk && header.has(Header::kHasChunk))
    std::copy(group.chunk->words.begin(), group.chunk->words.end(), next);
}

void Record::write_group(const float* values, const PageView& block, const Group& group,
                         std::uint16_t* const* rows) {
  const SideView& side = side_of(block, side_);
  const int count = group.count;
  if (side_ == Side::kValues && side.bits == 0)
    return write_plain(values, count, std::nullopt, rows);
  Header header{0, Header::bits_in(ref_.config.format.at(block.precision)), 0, 1};
  if (side_ == Side::kKeys && side.bits != 0) {
    const std::span turns = std::span(group.turns.of_token).first(count);
    header.turn = turns.back();
    header.stretch = group.turns.stretch;
    if (block.balanced) header.flags |= Header::kBalanced;
    if (std::count(turns.begin(), turns.end(), turns.back()) != count)
      header.flags |= Header::kMovedApart;
  }
  if (group.chunk && count == kPageTokens && side.bits != 0 && !header.has(Header::kMovedApart) &&
      codes_survive(side, group, kMostPlanes)) {
    header.flags |= Header::kHasChunk | group.chunk->number << Header::kChunkNumberShift;
  }
  const std::size_t words = words_needed(header, count);
  int planes = 1;
  while (planes <= kMostPlanes && capacity(count, planes) < words) planes *= 2;
  // One plane costs about what float16 itself does, so there is nothing better to fall back on.
  if (planes > kMostPlanes ||
      (planes > 1 && side.bits != 0 && !codes_survive(side, group, planes))) {
    return write_plain(values, count, Mark::kOpenForGood, rows);
  }

  rows_.count = count;
  rows_.planes = planes;
  ref_.runtime.kernels.round_rows(values, rows_);
  std::fill_n(words_, capacity(count, planes), 0);
  list_words(header, side, group);
  const std::uint32_t sum = checksum(header, words);
  std::memcpy(words_, &sum, sizeof sum);

  const std::ptrdiff_t columns = format_.dim - set_aside_;
  std::fill_n(rows_.record, ceil_div(count * planes, kWordBits) * format_.width, 0);
  for (std::ptrdiff_t line = 0; line < count * planes / kWordBits; ++line) {
    std::copy_n(words_ + line * columns, columns, rows_.record + line * format_.width + set_aside_);
  }
  write_nibble(rows_.record, static_cast<unsigned>(Mark::kStartsGroup) + planes);
  ref_.runtime.kernels.hide_record(rows_, rows);
}

std::optional<Page> Record::read(int count, const std::uint16_t* const* rows) {
  const int planes = planes_of(read_mark(rows[0]));
  if (capacity(count, planes) < kHeaderWords) return std::nullopt;
  rows_.count = count;
  rows_.planes = planes;
  ref_.runtime.kernels.reveal_record(rows, rows_, values_);
  const std::ptrdiff_t columns = format_.dim - set_aside_;
  for (std::ptrdiff_t line = 0; line < count * planes / kWordBits; ++line) {
    std::copy_n(rows_.record + line * format_.width + set_aside_, columns, words_ + line * columns);
  }

  Header header{};
  std::memcpy(&header, words_, sizeof header);
  Page shape{.count = static_cast<std::uint8_t>(count),
             .anchors = 1,
             .balanced = header.has(Header::kBalanced)};
  const LaneFormat& format = ref_.config.format;
  if ((header.flags & 0xff) != Header::bits_in(format)) shape.precision = Precision::kEightBits;
  const std::size_t words = words_needed(header, count);
  const bool turnable = side_ == Side::kKeys && format_.bits != 0;
  if ((header.flags & 0xff) != Header::bits_in(format.at(shape.precision)) ||
      words > capacity(count, planes) || (shape.balanced && !turnable) ||
      (header.moved() && (!turnable || ref_.config.rotary() == nullptr)) ||
      header.checksum != checksum(header, words)) {
    return std::nullopt;
  }
  chunk_.reset();
  if (header.has(Header::kHasChunk) && format_.bits != 0) {
    const std::size_t size = room_for_a_chunk(format, set_aside_);
    chunk_ = {static_cast<std::size_t>(header.flags >> Header::kChunkNumberShift),
              {words_ + words - size, size}};
  }
  turns_.stretch = header.stretch;
  for (int i = 0; i < count; ++i) {
    const auto apart =
        static_cast<std::int16_t>(header.has(Header::kMovedApart) ? words_[words - count + i] : 0);
    turns_.of_token[i] = static_cast<std::int32_t>(std::int64_t{header.turn} + apart);
  }
  return shape;
}

void Record::undo_turns(int count) {
  const std::int32_t* turns = turns_.of_token.data();
  for (int first = 0, end = 1; first < count; first = end++) {
    while (end < count && turns[end] == turns[first]) ++end;
    if (turns[first] == 0 && turns_.stretch == 1) continue;
    ref_.runtime.kernels.turn_and_stretch(
        *ref_.config.rope, -std::int64_t{turns[first]}, 1 / turns_.stretch,
        values_ + std::ptrdiff_t{first} * format_.width, end - first, format_.width);
  }
}

bool Record::fill(const PageView& page) {
  const SideView& side = side_of(page, side_);
  const int count = rows_.count;
  const std::uint16_t* next = words_ + kHeaderWords;
  std::fill(std::copy_n(next, count, side.scales), side.scales + kPageTokens, 0);
  std::memcpy(side.gains, next + count, count);
  std::fill(side.gains + count, side.gains + kPageTokens, 0);
  next += count + ceil_div(count, 2);
  std::copy_n(next, side.width, side.anchors);
  if (side.balance != nullptr)
    store_balance(page, reinterpret_cast<const std::int8_t*>(next + side.width));
  undo_turns(count);
  if (format_.dim != format_.width) return find_codes_without_padding(page);
  ref_.runtime.kernels.snap_to_codes(values_, page, side_);
  return true;
}

/// The padding's channels decode to rounding errors, not to zeros. Each try takes them from the
/// last.
bool Record::find_codes_without_padding(const PageView& page) {
  const std::ptrdiff_t width = format_.width;
  const double tolerance = std::pow(0x1p-10 * (1 << rows_.planes), 2);
  Scratch scratch;
  auto* guess = scratch.zeros<float>(kPageTokens * width);
  for (int tries = 0; tries < kTriesWithoutPadding; ++tries) {
    for (int slot = 0; slot < page.count; ++slot)
      std::copy_n(values_ + slot * width, format_.dim, guess + slot * width);
    ref_.runtime.kernels.snap_to_codes(guess, page, side_);
    ref_.runtime.kernels.decode(page, side_, guess);
    bool found = true;
    for (int slot = 0; slot < page.count; ++slot) {
      double error = 0;
      double energy = 0;
      for (std::ptrdiff_t i = slot * width; i < slot * width + format_.dim; ++i) {
        error += (double{guess[i]} - values_[i]) * (double{guess[i]} - values_[i]);
        energy += double{values_[i]} * values_[i];
      }
      found = found && error <= tolerance * energy;
    }
    if (found) return true;
  }
  return false;
}

}  // namespace tightkv::detail
