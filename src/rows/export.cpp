#include "rows/export.h"

#include <utility>

#include "cache/state.h"
#include "rows/record.h"
#include "rows/tasks.h"

namespace tightkv::detail {
namespace {

/// Writes the tokens of one block at a time.
class BlockExporter {
 public:
  BlockExporter(const LayerRef& ref, Side side, const PositionRange& range, int set_aside,
                const RowTargets& targets, Scratch& scratch)
      : ref_(ref),
        side_(side),
        format_(side == Side::kKeys ? ref.config.format.keys : ref.config.format.values),
        range_(range),
        marked_(set_aside != 0),
        targets_(targets),
        record_(ref, side, set_aside, scratch) {}

  void write(std::ptrdiff_t head, std::span<const Page> entries) {
    if (!find_targets(head, entries)) return;
    PageView block(ref_.config.format, entries.front());
    block.count = static_cast<std::uint8_t>(entries.back().stop() - block.start);
    ref_.runtime.kernels.decode(block, side_, record_.values());
    const int count = close_up_and_turn(entries);
    if (!marked_ || !block.sealed()) {
      const bool has_mark = marked_ && side_ == Side::kKeys;
      return record_.write_plain(record_.values(), count,
                                 has_mark ? std::optional(mark_of(block.precision)) : std::nullopt,
                                 rows_.data());
    }
    Group group;
    int first = 0;
    for (const Page& entry : entries) {
      for (int slot = entry.start; slot < entry.stop(); ++slot) {
        if (group.count != 0 && !joins(group, entry, block.anchor_of(slot)))
          first += flush(block, group, first);
        group.anchor = block.anchor_of(slot);
        group.turns.stretch = entry.stretch;
        group.turns.of_token[group.count] = entry.turn;
        group.slots[group.count++] = static_cast<std::uint8_t>(slot);
      }
    }
    flush(block, group, first);
  }

 private:
  static bool joins(const Group& group, const Page& entry, int anchor) {
    return anchor == group.anchor && entry.stretch == group.turns.stretch &&
           std::abs(std::int64_t{entry.turn} - group.turns.of_token[0]) <= kMostTurnApart;
  }

  /// Returns whether there is any.
  bool find_targets(std::ptrdiff_t head, std::span<const Page> entries) {
    bool any = false;
    const std::int64_t first = entries.front().first;
    for (std::int64_t position = first; position <= entries.back().last; ++position) {
      std::uint16_t* row =
          position >= range_.start && position < range_.stop ? targets_.row(position) : nullptr;
      rows_.at(position - first) = row != nullptr ? row + head * format_.dim : nullptr;
      any = any || row != nullptr;
    }
    return any;
  }

  /// Leaves the entries' tokens at the start of the record's values, and returns their number.
  int close_up_and_turn(std::span<const Page> entries) {
    const std::ptrdiff_t width = format_.width;
    int count = 0;
    for (const Page& entry : entries) {
      float* rows = record_.values() + count * width;
      if (entry.start != count)
        std::memmove(rows, record_.values() + entry.start * width,
                     sizeof(float) * entry.count * width);
      if (side_ == Side::kKeys && (entry.turn != 0 || entry.stretch != 1)) {
        ref_.runtime.kernels.turn_and_stretch(*ref_.config.rope, entry.turn, entry.stretch, rows,
                                              entry.count, format_.width);
      }
      count += entry.count;
    }
    return count;
  }

  /// Writes and empties a group that starts at the block's token number `first`. Returns its size.
  int flush(const PageView& block, Group& group, std::ptrdiff_t first) {
    record_.write_group(record_.values() + first * format_.width, block, group,
                        rows_.data() + first);
    return std::exchange(group.count, 0);
  }

  const LayerRef& ref_;
  Side side_;
  SideFormat format_;
  PositionRange range_;
  bool marked_;
  const RowTargets& targets_;
  Record record_;
  std::array<std::uint16_t*, kPageTokens> rows_{};
};

}  // namespace

void export_rows(const Sequence& sequence, int layer, Side side, const PositionRange& range,
                 int set_aside, const RowTargets& targets) {
  const LockedSequence self(sequence);
  const LayerRef ref = self->layer(layer);
  const TaskRanges tasks(ref.config, range);
  ref.runtime.executor.run_if(
      range.size() > kPositionsPerTask, tasks.count(), [&](std::size_t task) {
        Scratch scratch;
        BlockExporter exporter(ref, side, range, set_aside, targets, scratch);
        for (int head = 0; head < ref.config.heads; ++head) {
          for_each_block_in(ref.layer.lanes[head], tasks[task], task == 0,
                            [&](std::span<const Page> entries) { exporter.write(head, entries); });
        }
      });
}

}  // namespace tightkv::detail
