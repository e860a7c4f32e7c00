#include "lanes/seal.h"

#include <cstring>

#include "lanes/rounding.h"

namespace tightkv::detail {
namespace {

struct PageRange {
  std::size_t begin = 0;
  std::size_t end = 0;
};

PageRange pages_due(const LayerRef& ref, const Lane& lane) {
  const std::vector<Page>& pages = lane.pages;
  std::size_t end = page_reaching(lane, ref.layer.length - ref.config.recent);
  if (end == pages.size() && end != 0 && pages.back().count < kPageTokens) --end;
  std::size_t begin = end;
  while (begin != 0 && !pages[begin - 1].sealed() && pages[begin - 1].first >= ref.config.sinks) {
    --begin;
  }
  return {begin, end};
}

}  // namespace

void seal_page(const LayerRef& ref, Page& page, const float* key_feedback) {
  const LaneFormat& format = ref.config.format;
  Page shape = page;
  shape.start = 0;
  shape.shift = 0;
  Scratch scratch;
  Page open = page;
  if (page.start != 0) {
    open = shape;
    open.data = scratch.zeros<std::byte>(PageLayout(format, open).bytes);
    copy_tokens(PageView(format, page), PageView(format, open));
  }
  shape.capacity = kPageTokens;
  shape.anchors = 1;
  NewPage sealed(ref.runtime.pool, format, shape, page.count < kPageTokens);
  const PageView from(format, open);
  const PageView to(format, sealed.page);
  for (int slot = 0; page.listed && slot < page.count; ++slot)
    to.positions[slot] = from.position(slot);
  encode_page(ref.runtime.kernels, format, from, to, key_feedback, false);
  sealed.replace(page, ref.runtime.pool);
}

void encode_page(const Kernels& kernels, const LaneFormat& format, const PageView& open,
                 const PageView& sealed, const float* key_feedback, bool anchors_given) {
  for (const Side side : {Side::kKeys, Side::kValues}) {
    const SideFormat& target = side == Side::kKeys ? format.keys : format.values;
    if (target.bits != 0) {
      kernels.encode(
          open, sealed, side,
          {target.gaussian_step, anchors_given, side == Side::kKeys ? key_feedback : nullptr});
      continue;
    }
    Scratch scratch;
    auto* rows = scratch.take<float>(std::size_t{kPageTokens} * target.width);
    kernels.decode(open, side, rows);
    kernels.store_tokens(Tensor::contiguous(rows, DType::kFloat32, open.count, 1, target.width), 0,
                         side, sealed, 0);
  }
}

void seal_old_pages(Transaction& transaction, const LayerRef& ref) {
  if (!ref.config.format.seals()) return;
  Scratch scratch;
  const std::span<PageRange> due = scratch.span<PageRange>(ref.config.heads);
  std::size_t most = 0;
  for (std::size_t head = 0; head < due.size(); ++head) {
    Lane& lane = ref.layer.lanes[head];
    due[head] = pages_due(ref, lane);
    if (due[head].begin == due[head].end) continue;
    most = std::max(most, due[head].end - due[head].begin);
    transaction.edit(lane, due[head].begin);
    // Growing the list now spares the steps that seal nothing any allocation.
    if (lane.pages.capacity() < lane.pages.size() + 2)
      lane.pages.reserve(2 * lane.pages.size() + 2);
  }
  if (most == 0) return;

  // A lane's pages are dealt out to a few tasks, each of which factors the moments for itself.
  const std::size_t stripes = std::min(most, ref.runtime.executor.stripes(due.size()));
  ref.runtime.executor.run(due.size() * stripes, [&](std::size_t task) {
    Lane& lane = ref.layer.lanes[task / stripes];
    const PageRange range = due[task / stripes];
    if (range.begin + task % stripes >= range.end) return;
    Scratch own;
    const float* feedback = key_feedback(ref, lane, own.take<float>(feedback_size(ref.config)));
    for (std::size_t i = range.begin + task % stripes; i < range.end; i += stripes) {
      seal_page(ref, lane.pages[i], feedback);
    }
  });
}

}  // namespace tightkv::detail
