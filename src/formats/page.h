// What a page's bytes mean. A page is self-contained, and the same on every instruction set.
#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>

#include "common/arithmetic.h"
#include "formats/balance.h"
#include "formats/codes.h"
#include "formats/dtype.h"
#include "formats/format.h"

namespace tightkv::detail {

inline constexpr int kPageTokens = 64;
inline constexpr int kCapacityStep = 16;
inline constexpr int kMaxAnchors = 16;

/// The keys or the values of a layer.
struct SideFormat {
  int dim = 0;
  int width = 0;  // `dim`, padded with zeros to whole groups of codes.
  int bits = 0;   // Of a sealed token's channel; 0 if sealing leaves this side as floats.
  float gaussian_step = 0;

  static SideFormat of(int dim, Format format) {
    return {dim, round_up(dim, kGroupCodes), info_of(format).bits, info_of(format).gaussian_step};
  }
};

/// How far a page's tokens may be rounded. All but the first keep a value from being rounded twice.
enum class Precision : std::uint8_t {
  kFormat,     // To the lane's format.
  kEightBits,  // No further, since they may have been rounded before they came.
  kFloats,     // Not at all: the page is never sealed.
};

struct LaneFormat {
  SideFormat keys;
  SideFormat values;
  DType dtype = DType::kFloat16;
  bool latent = false;  // A token's value follows its key, and queries meet both.

  [[nodiscard]] bool seals() const { return keys.bits != 0 || values.bits != 0; }

  /// The size of a query, and of all of a token that it meets: its whole key.
  [[nodiscard]] SideFormat queries() const {
    const int dim = keys.dim + (latent ? values.dim : 0);
    return {dim, round_up(dim, kGroupCodes)};
  }

  /// That of the lane's pages of this precision, once they are sealed.
  [[nodiscard]] LaneFormat at(Precision precision) const {
    if (precision != Precision::kEightBits) return *this;
    const auto widened = [](const SideFormat& side) {
      return side.bits == 0 ? side : SideFormat{side.dim, side.width, 8, 0};
    };
    return {widened(keys), widened(values), dtype, latent};
  }
};

/// A lane's entry for one page. Entries that share the bytes, in one lane or in several, may each
/// see other slots of them, at other positions.
struct Page {
  std::byte* data = nullptr;
  // Bit i is set if position `first` + i is missing. If `listed`, it is set if slot i is a hole,
  // which only the copies of lanes/gather.h have.
  std::uint64_t gaps = 0;
  std::int32_t first = 0;  // Positions of the first and last token.
  std::int32_t last = 0;
  std::int32_t shift = 0;  // Added to the positions that are stored, if `listed`.
  std::int32_t turn = 0;   // The keys count as embedded so many positions later than they were.
  float stretch = 1;       // The keys' rotary channels count as so many times as large.
  std::uint8_t start = 0;  // The tokens are in `count` slots from this one on.
  std::uint8_t count = 0;
  std::uint8_t capacity = kPageTokens;  // A multiple of kCapacityStep; 64 when sealed.
  std::uint8_t anchors = 0;             // 0: open, 1: sealed, more: packed from several pages.
  bool listed = false;                  // Positions are stored, instead of running from `first`.
  bool balanced = false;                // Sealed keys have a balance; see formats/balance.h.
  std::uint8_t homes = 0;               // Tokens of the first so many anchors were encoded twice.
  Precision precision = Precision::kFormat;
  bool filed = false;  // `data` is only a stub; see lanes/filing.h. It is never `listed`.

  [[nodiscard]] bool sealed() const { return anchors != 0; }
  [[nodiscard]] bool may_seal() const { return !sealed() && precision != Precision::kFloats; }
  [[nodiscard]] std::uint64_t holes() const { return listed ? gaps : 0; }

  /// The slot after the last token's.
  [[nodiscard]] int stop() const { return start + count; }
};

/// The arrays of one side of a page. Slots that do not count hold anything.
struct SideView {
  int bits = 0;  // 0: `matrix` holds floats of the lane's dtype, and nothing else is present.
  int width = 0;
  std::int8_t* balance = nullptr;    // [width]; null unless these are a balanced page's keys.
  std::uint16_t* scales = nullptr;   // [64] bfloat16
  std::int8_t* gains = nullptr;      // [64]
  std::uint16_t* anchors = nullptr;  // [anchors][width] bfloat16, rotated
  std::byte* matrix = nullptr;       // Keys [width][capacity], values [capacity][width].

  [[nodiscard]] std::uint32_t* words() const { return reinterpret_cast<std::uint32_t*>(matrix); }
};

/// Where each array of a page starts, in the order stored. Each is a multiple of 64 bytes long.
class PageLayout {
 public:
  struct Side {
    int bits, width;
    std::size_t scales, gains, anchors, matrix, end;
  };

  PageLayout(const LaneFormat& format, const Page& page) {
    positions = place(page.listed ? sizeof(std::int32_t) * page.capacity : 0);
    anchor_ids = place(page.anchors > 1 ? kPageTokens : 0);
    balance = place(page.balanced ? round_up(format.keys.width, 64) : 0);
    keys = place(format.keys, format.dtype, page);
    values = place(format.values, format.dtype, page);
  }

  /// Whether two pages of a lane have the same layout.
  static bool same(const Page& a, const Page& b) {
    return a.capacity == b.capacity && a.anchors == b.anchors && a.listed == b.listed &&
           a.balanced == b.balanced && a.precision == b.precision;
  }

  std::size_t bytes = 0;
  std::size_t positions;
  std::size_t anchor_ids;
  std::size_t balance;
  Side keys;
  Side values;

 private:
  std::size_t place(std::size_t size) { return (bytes += size) - size; }

  Side place(const SideFormat& format, DType dtype, const Page& page) {
    Side side{page.sealed() ? format.bits : 0, format.width, 0, 0, 0, 0, 0};
    if (side.bits != 0 && page.precision == Precision::kEightBits) side.bits = 8;
    const std::size_t cells = std::size_t{page.capacity} * format.width;
    if (side.bits != 0) {
      side.scales = place(sizeof(std::uint16_t) * kPageTokens);
      side.gains = place(kPageTokens);
      side.anchors = place(sizeof(std::uint16_t) * page.anchors * format.width);
    }
    side.matrix = place(side.bits != 0 ? cells * side.bits / 8 : cells * size_of(dtype));
    side.end = bytes;
    return side;
  }
};

/// A page with its arrays located.
struct PageView : Page {
  PageView(const LaneFormat& format, const Page& page)
      : PageView(PageLayout(format, page), format.dtype, page) {}

  PageView(const PageLayout& layout, DType type, const Page& page)
      : Page(page),
        dtype(type),
        positions(reinterpret_cast<std::int32_t*>(data + layout.positions)),
        anchor_ids(reinterpret_cast<std::uint8_t*>(data + layout.anchor_ids)),
        keys(locate(layout.keys)),
        values(locate(layout.values)) {
    if (balanced) keys.balance = reinterpret_cast<std::int8_t*>(data + layout.balance);
  }

  [[nodiscard]] std::int32_t position(int slot) const {
    if (listed) return positions[slot] + shift;
    if (gaps == 0) return first + (slot - start);
    std::uint64_t held = ~gaps;
    for (int earlier = start; earlier < slot; ++earlier) held &= held - 1;
    return first + std::countr_zero(held);
  }

  [[nodiscard]] int anchor_of(int slot) const { return anchors > 1 ? anchor_ids[slot] : 0; }

  /// The first slot that holds `limit` or a later position; `stop()` if none does.
  [[nodiscard]] int slot_reaching(std::int64_t limit) const {
    if (limit <= first) return start;
    if (limit > last) return stop();
    if (!listed) {
      const auto before = static_cast<int>(limit - first);
      return start + before - (gaps == 0 ? 0 : std::popcount(gaps & lowest_bits(before)));
    }
    int slot = start + 1;
    while (position(slot) < limit) ++slot;
    return slot;
  }

  /// An entry for the slots [from, to) alone, which are among this one's and at least one.
  [[nodiscard]] Page slots(int from, int to) const {
    Page part = *this;
    part.first = position(from);
    part.last = position(to - 1);
    if (gaps != 0) part.gaps = (gaps >> (part.first - first)) & lowest_bits(part.last - part.first);
    part.start = static_cast<std::uint8_t>(from);
    part.count = static_cast<std::uint8_t>(to - from);
    return part;
  }

  DType dtype;
  std::int32_t* positions;   // [capacity], if `listed`
  std::uint8_t* anchor_ids;  // [64], with more than one anchor
  SideView keys;
  SideView values;

 private:
  static std::uint64_t lowest_bits(int bits) { return (std::uint64_t{1} << bits) - 1; }

  [[nodiscard]] SideView locate(const PageLayout::Side& side) const {
    return {side.bits,
            side.width,
            nullptr,
            reinterpret_cast<std::uint16_t*>(data + side.scales),
            reinterpret_cast<std::int8_t*>(data + side.gains),
            reinterpret_cast<std::uint16_t*>(data + side.anchors),
            data + side.matrix};
  }
};

/// Copies a token's key and value, as they are stored, into an all-zero slot of a page of the same
/// kind, open or sealed. The position and the anchor are the caller's to set.
void copy_token(const PageView& from, int from_slot, const PageView& to, int to_slot);

/// Copies all the tokens so, with their positions and anchor ids, to the slots from `to.start` on.
void copy_tokens(const PageView& from, const PageView& to);

/// Gives a balanced page its balance, [key width].
void store_balance(const PageView& page, const std::int8_t* balance);

/// Copies what the tokens of a page have in common, its anchors and its balance, to one like it.
void copy_common_parts(const PageView& from, const PageView& to);

}  // namespace tightkv::detail
