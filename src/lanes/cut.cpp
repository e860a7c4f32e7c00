#include "lanes/cut.h"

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
      page.count = view.count_before(length);
      page.last = view.position(page.count - 1);
      lane.held -= view.count - page.count;
    }
    lane.tallied = std::min(lane.tallied, lane.held);
    if (length != 0) continue;
    for (int which = 0; which < kAttachmentCount; ++which) {
      lane.attach(ref.runtime.pool, static_cast<Attachment>(which), nullptr);
    }
  }
}

}  // namespace tightkv::detail
