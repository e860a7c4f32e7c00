#include "lanes/cut.h"

#include "common/errors.h"
#include "lanes/summaries.h"
#include "lanes/tally_block.h"
#include "lanes/working_set.h"

namespace tightkv::detail {
namespace {

void drop_pages(Pool& pool, Lane& lane, std::size_t begin, std::size_t end) {
  for (std::size_t i = begin; i < end; ++i) {
    lane.held -= lane.pages[i].count;
    pool.retire(lane.pages[i].data);
  }
  const auto pages = lane.pages.begin();
  lane.pages.erase(pages + static_cast<std::ptrdiff_t>(begin),
                   pages + static_cast<std::ptrdiff_t>(end));
}

/// Puts the pages from `position` on under edit, with none that straddles it. Returns the index of
/// the first.
std::size_t split_at(Transaction& transaction, const LaneFormat& format, Lane& lane,
                     std::int64_t position) {
  const std::size_t index = page_reaching(lane, position);
  transaction.edit(lane, index);
  if (index == lane.pages.size() || lane.pages[index].first >= position) return index;
  const PageView page(format, lane.pages[index]);
  const int slot = page.slot_reaching(position);
  lane.pages.insert(lane.pages.begin() + static_cast<std::ptrdiff_t>(index),
                    page.slots(page.start, slot));
  lane.pages[index + 1] = page.slots(slot, page.stop());
  return index + 1;
}

/// Drops the scores of `count` tokens, from number `first` of those held.
void drop_from_tally(Pool& pool, Lane& lane, std::int64_t first, std::int64_t count) {
  if (count == 0 || first >= lane.tallied) return;
  Scratch scratch;
  const std::span<float> tally = load_tally(lane, lane.tallied, scratch);
  const auto end = std::copy(tally.begin() + std::min(first + count, lane.tallied), tally.end(),
                             tally.begin() + first);
  store_tally(pool, lane, {tally.begin(), end});
}

void turn_pages(std::span<Page> pages, std::int64_t by) {
  for (Page& page : pages) {
    if (by > kMaxLength - page.turn || by < -kMaxLength - page.turn) {
      refuse("moving keys by ", by, " positions, after ", page.turn,
             " so far, passes the limit of ", kMaxLength, " for a sequence; start a new one");
    }
    page.turn = static_cast<std::int32_t>(page.turn + by);
  }
}

/// A layer of no length is as good as new. Its lanes are under edit.
void reset_if_empty(const LayerRef& ref) {
  if (ref.layer.length != 0) return;
  ref.layer.edited = false;
  ref.layer.new_defaults = true;
  ref.layer.scored = ref.config.scored;
  for (Lane& lane : ref.layer.lanes) {
    for (int which = 0; which < kAttachmentCount; ++which) {
      lane.attach(ref.runtime.pool, static_cast<Attachment>(which), nullptr);
    }
  }
}

}  // namespace

void slide_window(Transaction& transaction, const LayerRef& ref) {
  if (ref.config.window == 0) return;
  const std::int64_t oldest = ref.config.oldest_seen(ref.layer.length - 1 - kRollbackReach);
  for (Lane& lane : ref.layer.lanes) {
    const std::size_t begin = pages_before(lane, ref.config.sinks);
    const std::size_t end = page_reaching(lane, oldest);
    if (begin >= end) continue;
    transaction.edit(ref.layer);
    transaction.edit(lane, begin);
    ref.layer.horizon = std::max<std::int64_t>(ref.layer.horizon, lane.pages[end - 1].last + 1);
    drop_pages(ref.runtime.pool, lane, begin, end);
  }
}

bool window_intact(const LayerRef& ref, std::int64_t position) {
  return ref.config.oldest_seen(position) >= ref.layer.horizon;
}

void cut_tail(Transaction& transaction, const LayerRef& ref, std::int64_t length) {
  transaction.edit(ref.layer);
  ref.layer.length = length;
  if (length <= ref.config.sinks) ref.layer.horizon = 0;
  for (Lane& lane : ref.layer.lanes) {
    transaction.edit(lane, page_reaching(lane, length));
    drop_pages(ref.runtime.pool, lane, pages_before(lane, length), lane.pages.size());
    if (!lane.pages.empty() && lane.pages.back().last >= length) {
      Page& page = lane.pages.back();
      const PageView view(ref.config.format, page);
      page = view.slots(view.start, view.slot_reaching(length));
      lane.held -= view.count - page.count;
    }
    lane.tallied = std::min(lane.tallied, lane.held);
    drop_summaries_from(ref, lane, length);
    truncate_working_set(ref, lane);
  }
  reset_if_empty(ref);
}

void cut_range(Transaction& transaction, const LayerRef& ref, const PositionRange& range) {
  transaction.edit(ref.layer);
  ref.layer.edited = true;
  for (Lane& lane : ref.layer.lanes) {
    const std::size_t begin = split_at(transaction, ref.config.format, lane, range.start);
    const std::size_t end = split_at(transaction, ref.config.format, lane, range.stop);
    const std::int64_t held = lane.held;
    drop_pages(ref.runtime.pool, lane, begin, end);
    std::int64_t older = 0;
    for (const Page& page : std::span(lane.pages).first(begin)) older += page.count;
    drop_from_tally(ref.runtime.pool, lane, older, held - lane.held);
    lane.forget_recent_calls(ref.runtime.pool);
    if (held - lane.held != range.size()) drop_summaries_from(ref, lane, range.start);
  }
}

void close_gap(Transaction& transaction, const LayerRef& ref, const PositionRange& gap) {
  const auto distance = static_cast<std::int32_t>(gap.size());
  transaction.edit(ref.layer);
  ref.layer.length -= distance;
  // The window may now reach tokens that it has freed. They count as evicted, so that rollback goes
  // as far as it did.
  ref.layer.horizon =
      ref.layer.horizon - distance > ref.config.sinks ? ref.layer.horizon - distance : 0;
  for (Lane& lane : ref.layer.lanes) {
    const std::size_t begin = split_at(transaction, ref.config.format, lane, gap.stop);
    const std::span<Page> later = std::span(lane.pages).subspan(begin);
    if (ref.config.rotary() != nullptr) turn_pages(later, -distance);
    for (Page& page : later) {
      page.first -= distance;
      page.last -= distance;
      if (page.listed) page.shift -= distance;
    }
    move_summaries(ref, lane, gap);
    // Tokens that land among the sinks become sinks, which share a page with no others.
    if (gap.start < ref.config.sinks)
      split_at(transaction, ref.config.format, lane, ref.config.sinks);
  }
  reset_if_empty(ref);
}

}  // namespace tightkv::detail
