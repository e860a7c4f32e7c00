#include "rows/export.h"

#include <numeric>
#include <utility>

#include "cache/state.h"
#include "lanes/filing.h"
#include "rows/statistics.h"
#include "rows/tasks.h"

namespace tightkv::detail {
namespace {

/// The rows of a task's tokens. They are made here, in the processor's cache, and leave in runs.
class TaskRows {
 public:
  TaskRows(const PositionRange& range, std::size_t row_size, Scratch& scratch)
      : range_(range),
        row_size_(row_size),
        halves_(scratch.take<std::uint16_t>(range.size() * row_size)),
        targets_(scratch.span<std::uint16_t*>(range.size())) {}

  void find(const RowTargets& targets) {
    for (std::int64_t i = 0; i < range_.size(); ++i) targets_[i] = targets.row(range_.start + i);
  }

  /// Null for a token that is not wanted, or is another task's.
  [[nodiscard]] std::uint16_t* row(std::int64_t position) const {
    const auto index = static_cast<std::size_t>(position - range_.start);
    return index < targets_.size() && targets_[index] != nullptr ? halves_ + index * row_size_
                                                                 : nullptr;
  }

  void deliver(const RowTargets& targets) const {
    for (std::size_t first = 0, end = 1; first < targets_.size(); first = end++) {
      if (targets_[first] == nullptr) continue;
      while (end < targets_.size() && targets_[end] == targets_[end - 1] + row_size_) ++end;
      for (std::size_t i = first; i < end; ++i)
        targets.label(range_.start + static_cast<std::int64_t>(i), halves_ + i * row_size_);
      std::copy(halves_ + first * row_size_, halves_ + end * row_size_, targets_[first]);
    }
  }

 private:
  PositionRange range_;
  std::size_t row_size_;
  std::uint16_t* halves_;
  std::span<std::uint16_t*> targets_;
};

/// Writes the tokens of one block at a time.
class BlockExporter {
 public:
  BlockExporter(const LayerRef& ref, Side side, int set_aside, const TaskRows& targets,
                Scratch& scratch)
      : ref_(ref),
        side_(side),
        format_(side == Side::kKeys ? ref.config.format.keys : ref.config.format.values),
        marked_(set_aside != 0),
        targets_(targets),
        record_(ref, side, set_aside, scratch),
        statistics_(ref.config, set_aside),
        statistics_room_(scratch.take<std::uint16_t>(statistics_.words())) {}

  void write(std::ptrdiff_t head, std::span<const Page> entries) {
    if (!find_targets(head, entries)) return;
    Scratch scratch;
    PageView block(ref_.config.format,
                   fetched(ref_.runtime.pool, ref_.config.format, entries.first(1), scratch)[0]);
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
    group.chunk = chunk_for(ref_.config, statistics_, ref_.layer.lanes[head], entries.front(),
                            side_, statistics_room_);
    int first = 0;
    for (const Page& entry : entries) {
      for (int slot = entry.start, end = slot; slot < entry.stop(); slot = end) {
        const int anchor = block.anchor_of(slot);
        if (block.anchors == 1) end = entry.stop();
        while (end < entry.stop() && block.anchor_of(end) == anchor) ++end;
        if (group.count != 0 && !joins(group, entry, anchor)) first += flush(block, group, first);
        group.anchor = anchor;
        group.turns.stretch = entry.stretch;
        std::fill_n(&group.turns.of_token[group.count], end - slot, entry.turn);
        std::iota(&group.slots[group.count], &group.slots[group.count] + (end - slot), slot);
        group.count += end - slot;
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
    std::size_t i = 0;
    for (std::int64_t position = entries.front().first; position <= entries.back().last;
         ++position) {
      std::uint16_t* row = targets_.row(position);
      rows_[i++] = row != nullptr ? row + head * format_.dim : nullptr;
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
  bool marked_;
  const TaskRows& targets_;
  Record record_;
  StatisticsLayout statistics_;
  std::uint16_t* statistics_room_;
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
        const int dim =
            (side == Side::kKeys ? ref.config.format.keys : ref.config.format.values).dim;
        TaskRows own(tasks[task], static_cast<std::size_t>(ref.config.heads) * dim, scratch);
        own.find(targets);
        prefetch_pages(ref, side, tasks[task]);
        BlockExporter exporter(ref, side, set_aside, own, scratch);
        for (int head = 0; head < ref.config.heads; ++head) {
          for_each_block_in(ref.layer.lanes[head], tasks[task], true,
                            [&](std::span<const Page> entries) { exporter.write(head, entries); });
        }
        own.deliver(targets);
      });
}

std::size_t export_scratch_bytes(int heads, int dim) {
  // A task's rows, which may start among the sinks; a page as filed, as floats, halves and records;
  // statistics.
  const auto size = static_cast<std::size_t>(dim);
  return sizeof(std::uint16_t) * 2 * kPositionsPerTask * (heads * size + 4) +
         (size + 64) * (20 * std::size_t{kPageTokens} + 2 * size);
}

}  // namespace tightkv::detail
