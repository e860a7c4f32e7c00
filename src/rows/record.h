// A group is a run of sealed tokens of one head that share an anchor. Each of its sides hides a
// record in the lowest 1, 2 or 4 bits of its rows: the fewest that hold it. In 16-bit words:
//
//   checksum (2), flags (1), turn (2), stretch (2),
//   and if the side has codes: scales (tokens), gains (tokens / 2), anchor (width),
//   any balance (width / 2), and if the keys have moved apart, their turns less the last (tokens);
//   or else, in a full group, any chunk of rows/statistics.h.
//
// The checksum covers the record, every other bit of the rows, and the rope if the keys have moved.
// So a group that has been edited, or has lost a row, is never taken for one.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <span>

#include "lanes/layer_ref.h"
#include "rows/marks.h"

namespace tightkv::detail {

/// How a group's keys have moved since they were sealed.
struct GroupTurns {
  std::array<std::int32_t, kPageTokens> of_token{};
  float stretch = 1;
};

/// A part of something larger, which a record may carry along.
struct Chunk {
  static constexpr std::size_t kMost = 32;

  std::size_t number;
  std::span<const std::uint16_t> words;
};

/// The tokens of a group, in one block.
struct Group {
  int count = 0;
  int anchor = 0;
  std::array<std::uint8_t, kPageTokens> slots{};
  GroupTurns turns;
  std::optional<Chunk> chunk;  // It is left out if the rows cannot spare the bits.
};

/// Room for one side of one group at a time, and its way to and from rows.
class Record {
 public:
  /// `set_aside` counts the channels of a row that carry no record, kMarkChannels among them.
  Record(const LayerRef& ref, Side side, int set_aside, Scratch& scratch);

  /// The words that a full group can spare, on any side that has codes.
  static std::size_t room_for_a_chunk(const LaneFormat& format, int set_aside);

  /// [64][width]: the values of the rows, for the caller to fill before writing them.
  [[nodiscard]] float* values() const { return values_; }

  /// Writes `count` rows with a mark and no record. Null ones are left out.
  void write_plain(const float* values, int count, std::optional<Mark> mark,
                   std::uint16_t* const* rows);

  /// Writes a group's rows with its record, or as floats for good if they are too few to carry it.
  void write_group(const float* values, const PageView& block, const Group& group,
                   std::uint16_t* const* rows);

  /// Reads the record of `count` rows. If it is whole, and of a format that the lane can hold,
  /// returns the shape of a page for the group.
  std::optional<Page> read(int count, const std::uint16_t* const* rows);

  /// These follow a `read` that succeeded.
  [[nodiscard]] const GroupTurns& turns() const { return turns_; }
  [[nodiscard]] const std::optional<Chunk>& chunk() const { return chunk_; }
  /// Fills the side of a page of that shape. Returns false if the codes could not be found.
  bool fill(const PageView& page);

 private:
  struct Header;

  [[nodiscard]] std::size_t words_needed(const Header& header, int count) const;
  [[nodiscard]] std::size_t capacity(int count, int planes) const;
  [[nodiscard]] std::uint32_t checksum(const Header& header, std::size_t words) const;
  void list_words(const Header& header, const SideView& side, const Group& group);
  void undo_turns(int count);
  bool find_codes_without_padding(const PageView& page);

  const LayerRef& ref_;
  Side side_;
  SideFormat format_;
  int set_aside_;
  float* values_;
  std::uint16_t* words_;  // The record in order, before it is dealt out to the columns.
  MarkedRows rows_;
  GroupTurns turns_;
  std::optional<Chunk> chunk_;
};

}  // namespace tightkv::detail
