#include "rows/import.h"

#include <mutex>
#include <utility>

#include "cache/edits.h"
#include "cache/state.h"
#include "lanes/write.h"
#include "rows/statistics.h"
#include "rows/tasks.h"

namespace tightkv::detail {
namespace {

/// One side of a layer, as it comes.
struct Source {
  const LayerRef& ref;
  Side side;
  std::span<const std::uint16_t* const> rows;
  int set_aside;
  Precision unmarked;
  std::span<std::atomic<bool>> not_finite;
  ArrivingStatistics& statistics;

  [[nodiscard]] int dim() const {
    return (side == Side::kKeys ? ref.config.format.keys : ref.config.format.values).dim;
  }
  [[nodiscard]] const std::uint16_t* row(std::int64_t position, std::ptrdiff_t head) const {
    return rows[position] + head * dim();
  }

  [[nodiscard]] std::array<const std::uint16_t*, kPageTokens> rows_of(std::int64_t first, int count,
                                                                      int head) const {
    std::array<const std::uint16_t*, kPageTokens> found{};
    for (int i = 0; i < count; ++i) found[i] = row(first + i, head);
    return found;
  }

  void prefetch(const PositionRange& range) const {
    prefetch_rows(rows.subspan(range.start, range.size()),
                  static_cast<std::size_t>(ref.config.heads) * dim());
  }

  /// Stores the page's tokens in its side, which holds floats.
  void store_floats(const PageView& page, int head) const {
    constexpr std::uint16_t kExponent = 0x7c00;
    const std::ptrdiff_t size = dim();
    Scratch scratch;
    auto* halves = scratch.take<std::uint16_t>(page.count * size);
    for (int i = 0; i < page.count; ++i) {
      const std::uint16_t* from = row(page.first + i, head);
      std::uint16_t* to = halves + i * size;
      std::uint16_t largest = 0;
      for (int channel = 0; channel < size; ++channel) {
        largest = std::max<std::uint16_t>(largest, (to[channel] = from[channel]) & kExponent);
      }
      if (largest != kExponent) continue;
      std::fill_n(to, size, 0);
      not_finite[page.first + i] = true;
    }
    ref.runtime.kernels.store_tokens(
        Tensor::contiguous(halves, DType::kFloat16, page.count, 1, size), 0, side, page, 0);
  }
};

/// Pages that no lane owns yet.
struct MadePages {
  std::vector<Page> entries;
  std::vector<Pool::NewBlock> blocks;

  PageView add_block(const LayerRef& ref, Page shape, std::int64_t first, int count) {
    shape.first = static_cast<std::int32_t>(first);
    shape.last = shape.first + count - 1;
    shape.count = static_cast<std::uint8_t>(count);
    if (!shape.sealed()) shape.capacity = static_cast<std::uint8_t>(round_up(count, kCapacityStep));
    NewPage made(ref.runtime.pool, ref.config.format, shape, count < shape.capacity);
    blocks.push_back(std::move(made.block));
    return {ref.config.format, made.page};
  }
};

/// Makes the pages of one head, and fills their keys. The keys' marks say where pages end.
class KeyImporter {
 public:
  KeyImporter(const Source& source, Record& record, int head, MadePages& made)
      : source_(source), record_(record), head_(head), made_(made) {}

  /// Takes the groups that start in `range`, to their ends.
  void run(const PositionRange& range) {
    std::int64_t position = range.start == 0 ? 0 : end_of_group(range.start - 1);
    while (position < range.stop) {
      const bool open =
          !in_group(position + 1) && planes_of(mark(position)) == 0 && !in_group(position);
      std::int64_t end = end_of_group(position);
      while (open && end < range.stop && mark(end) == mark(position) && !in_group(end + 1)) ++end;
      if (open || !add_group(position, end))
        add_floats(position, end, open ? precision_of(mark(position)) : Precision::kFloats);
      position = end;
    }
  }

 private:
  [[nodiscard]] Mark mark(std::int64_t position) const {
    return source_.set_aside == 0 ? mark_of(source_.unmarked)
                                  : read_mark(source_.row(position, head_));
  }

  [[nodiscard]] bool in_group(std::int64_t position) const {
    return position < std::ssize(source_.rows) && mark(position) == Mark::kInGroup;
  }

  [[nodiscard]] std::int64_t end_of_group(std::int64_t position) const {
    while (in_group(++position)) {
    }
    return position;
  }

  bool add_group(std::int64_t first, std::int64_t end) {
    if (end - first > kPageTokens) return false;
    const auto count = static_cast<int>(end - first);
    const std::optional<Page> shape =
        record_.read(count, source_.rows_of(first, count, head_).data());
    if (!shape) return false;
    source_.statistics.add(head_, record_.chunk());
    const PageView page = made_.add_block(source_.ref, *shape, first, count);
    if (page.keys.bits == 0) {
      source_.store_floats(page, head_);
    } else if (!record_.fill(page)) {
      made_.blocks.pop_back();
      return false;
    }
    const GroupTurns& turns = record_.turns();
    for (int from = 0, to = 1; from < count; from = to++) {
      while (to < count && turns.of_token[to] == turns.of_token[from] &&
             first + to != source_.ref.config.sinks)
        ++to;
      Page& entry = made_.entries.emplace_back(page.slots(from, to));
      entry.turn = turns.of_token[from];
      entry.stretch = turns.stretch;
    }
    return true;
  }

  void add_floats(std::int64_t position, std::int64_t end, Precision precision) {
    const std::int64_t sinks = source_.ref.config.sinks;
    while (position < end) {
      // As in writing, a page after one that was cut gets what that one lacks.
      const Page* before = made_.entries.empty() ? nullptr : &made_.entries.back();
      std::int64_t room = before != nullptr && before->sealed() && before->count < kPageTokens
                              ? kPageTokens - before->count
                              : kPageTokens;
      if (position < sinks) room = std::min(room, sinks - position);
      const bool starts_text = position < sinks && source_.set_aside == 0;
      const PageView page =
          made_.add_block(source_.ref, {.precision = starts_text ? Precision::kFloats : precision},
                          position, static_cast<int>(std::min(room, end - position)));
      source_.store_floats(page, head_);
      made_.entries.push_back(page);
      position += page.count;
    }
  }

  const Source& source_;
  Record& record_;
  int head_;
  MadePages& made_;
};

void import_keys(const Source& source) {
  const LayerRef& ref = source.ref;
  const std::size_t heads = ref.config.heads;
  const TaskRanges tasks(ref.config, {0, std::ssize(source.rows)});
  std::vector<MadePages> made(tasks.count() * heads);
  ref.runtime.executor.run(tasks.count(), [&](std::size_t task) {
    Scratch scratch;
    source.prefetch(tasks[task]);
    Record record(ref, Side::kKeys, source.set_aside, scratch);
    for (std::size_t head = 0; head < heads; ++head) {
      KeyImporter(source, record, static_cast<int>(head), made[task * heads + head])
          .run(tasks[task]);
    }
  });
  std::vector<Lane> lanes(heads);
  for (std::size_t i = 0; i < made.size(); ++i) {
    Lane& lane = lanes[i % heads];
    lane.pages.insert(lane.pages.end(), made[i].entries.begin(), made[i].entries.end());
    lane.held = std::ssize(source.rows);
  }
  Pool::Ledger ledger(ref.runtime.pool);
  for (const Lane& lane : lanes)
    for_each_block(lane, lane.pages, 0, [&](std::byte* data) { ledger.add_owner(data); });
  ref.layer.lanes = std::move(lanes);
  ref.layer.length = std::ssize(source.rows);
  ref.layer.edited = true;
}

/// One entry for all the tokens of a block that `import_keys` made.
PageView whole_block(const LaneFormat& format, std::span<const Page> entries) {
  PageView block(format, entries.front());
  block.count = static_cast<std::uint8_t>(entries.back().stop());
  block.last = entries.back().last;
  return block;
}

/// Returns false if the block is sealed, and the rows do not bring its codes back.
bool fill_values(const Source& source, Record& record, int head, const PageView& block) {
  if (block.values.bits == 0) {
    source.store_floats(block, head);
    return true;
  }
  const std::optional<Page> shape =
      record.read(block.count, source.rows_of(block.first, block.count, head).data());
  if (shape) source.statistics.add(head, record.chunk());
  return shape && shape->precision == block.precision && record.fill(block);
}

/// Replaces the block that starts at `position` by one of floats.
void unseal(Transaction& transaction, const Source& source, int head, std::int64_t position) {
  const LayerRef& ref = source.ref;
  const LaneFormat& format = ref.config.format;
  Lane& lane = ref.layer.lanes[head];
  PageRange range{page_reaching(lane, position), page_reaching(lane, position)};
  while (range.end < lane.pages.size() &&
         lane.pages[range.end].data == lane.pages[range.begin].data)
    ++range.end;
  const std::span<const Page> entries = std::span(lane.pages).subspan(range.begin, range.size());
  const PageView sealed = whole_block(format, entries);
  MadePages made;
  const PageView open =
      made.add_block(ref, {.precision = Precision::kFloats}, position, sealed.count);
  Scratch scratch;
  const std::span<float> keys = scratch.span<float>(std::size_t{kPageTokens} * format.keys.width);
  ref.runtime.kernels.decode(sealed, Side::kKeys, keys.data());
  for (const Page& entry : entries) {
    const std::size_t width = format.keys.width;
    store_turned_keys(ref, entry.turn, entry.stretch,
                      keys.subspan(entry.start * width, entry.count * width), open, entry.start);
  }
  source.store_floats(open, head);
  const int sinks = open.slot_reaching(ref.config.sinks);
  if (sinks != 0) made.entries.push_back(open.slots(0, sinks));
  if (sinks != open.count) made.entries.push_back(open.slots(sinks, open.count));
  transaction.edit(lane, range.begin);
  replace_pages(lane, range, made.entries);
  static_cast<void>(made.blocks.front().release());
}

void import_values(const Source& source) {
  const LayerRef& ref = source.ref;
  const TaskRanges tasks(ref.config, {0, std::ssize(source.rows)});
  std::mutex mutex;
  std::vector<std::pair<int, std::int64_t>> failed;  // Heads, and where their blocks start.
  ref.runtime.executor.run(tasks.count(), [&](std::size_t task) {
    Scratch scratch;
    source.prefetch(tasks[task]);
    prefetch_pages(ref, Side::kValues, tasks[task]);
    Record record(ref, Side::kValues, source.set_aside, scratch);
    for (int head = 0; head < ref.config.heads; ++head) {
      for_each_block_in(
          ref.layer.lanes[head], tasks[task], false, [&](std::span<const Page> entries) {
            if (fill_values(source, record, head, whole_block(ref.config.format, entries))) return;
            const std::lock_guard lock(mutex);
            failed.emplace_back(head, entries.front().first);
          });
    }
  });
  Transaction transaction(ref.runtime.pool);
  for (const auto& [head, position] : failed) unseal(transaction, source, head, position);
  transaction.commit();
}

}  // namespace

RowImporter::RowImporter(const Cache& cache, std::size_t tokens, int set_aside, Precision unmarked)
    : sequence_(cache.sequence()),
      set_aside_(set_aside),
      unmarked_(unmarked),
      not_finite_(tokens),
      statistics_(cache.options().layers.size()) {}

RowImporter::RowImporter(RowImporter&&) noexcept = default;
RowImporter::~RowImporter() = default;

void RowImporter::add(int layer, Side side, std::span<const std::uint16_t* const> rows) {
  const LockedSequence self(sequence_);
  const LayerRef ref = self->layer(layer);
  std::unique_ptr<ArrivingStatistics>& statistics = statistics_[layer];
  if (!statistics)
    statistics = std::make_unique<ArrivingStatistics>(ref.config, set_aside_, rows.size());
  const Source source{ref, side, rows, set_aside_, unmarked_, not_finite_, *statistics};
  if (side == Side::kKeys) return import_keys(source);
  import_values(source);
  std::exchange(statistics, nullptr)->attach(ref);
  settle_layer(ref);
}

}  // namespace tightkv::detail
