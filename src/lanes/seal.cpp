#include "lanes/seal.h"

#include <cstring>

#include "lanes/balance.h"
#include "lanes/rounding.h"

namespace tightkv::detail {
namespace {

NewPage sealed_form(const LayerRef& ref, const Page& page, const std::int8_t* balance,
                    const float* key_feedback) {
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
  shape.balanced = balance != nullptr;
  NewPage sealed(ref.runtime.pool, format, shape, page.count < kPageTokens);
  const PageView from(format, open);
  const PageView to(format, sealed.page);
  for (int slot = 0; page.listed && slot < page.count; ++slot)
    to.positions[slot] = from.position(slot);
  if (shape.balanced) store_balance(to, balance);
  encode_page(ref.runtime.kernels, format, from, to, key_feedback, false);
  return sealed;
}

void seal_page(const LayerRef& ref, Page& page, const std::int8_t* balance,
               const float* key_feedback) {
  sealed_form(ref, page, balance, key_feedback).replace(page, ref.runtime.pool);
}

/// The balance of each page that is due in a lane.
struct Balances {
  /// Takes the pages into the lane's kBalance, one by one, so that chunking changes nothing.
  void choose(const LayerRef& ref, Lane& lane) const {
    const int width = ref.config.format.keys.width;
    Scratch scratch;
    Balancer balancer(ref, lane, scratch);
    for (std::size_t i = 0; i < due.size(); ++i) {
      balancer.add_keys(lane.pages[due.begin + i]);
      if (balancer.balance() == nullptr) continue;
      of_page[i] = room + i * width;
      std::copy_n(balancer.balance(), width, of_page[i]);
    }
    balancer.store(lane);
  }

  PageRange due;
  std::int8_t** of_page;  // [pages due], null at first.
  std::int8_t* room;      // [pages due][key width]
};

}  // namespace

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

void prepare_to_seal(Transaction& transaction, Lane& lane, const PageRange& due) {
  transaction.edit(lane, due.begin);
  // Growing the list now spares the steps that seal nothing any allocation.
  if (lane.pages.capacity() < lane.pages.size() + 2) lane.pages.reserve(2 * lane.pages.size() + 2);
}

NewPage seal_aside(const LayerRef& ref, Lane& lane, const Page& due) {
  if (ref.config.format.keys.bits == 0) return sealed_form(ref, due, nullptr, nullptr);
  Scratch scratch;
  Balancer balancer(ref, lane, scratch);
  balancer.add_keys(due);
  balancer.store(lane);
  auto* room = scratch.take<float>(feedback_size(ref.config));
  return sealed_form(ref, due, balancer.balance(), key_feedback(ref, lane, room));
}

void seal_page_like(const LayerRef& ref, const Lane& origin, Page& page) {
  if (ref.config.format.keys.bits == 0) return seal_page(ref, page, nullptr, nullptr);
  Scratch scratch;
  Balancer balancer(ref, origin, scratch);
  const bool changed = balancer.add_keys(page);
  auto* room = scratch.take<float>(feedback_size(ref.config));
  seal_page(ref, page, balancer.balance(), changed ? nullptr : key_feedback(ref, origin, room));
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
  const std::span<Balances> lanes = scratch.span<Balances>(ref.config.heads);
  std::size_t most = 0;
  for (std::size_t head = 0; head < lanes.size(); ++head) {
    Lane& lane = ref.layer.lanes[head];
    const PageRange due = lanes[head].due = pages_due(ref, lane);
    const std::size_t pages = due.size();
    if (pages == 0) continue;
    lanes[head].of_page = scratch.zeros<std::int8_t*>(pages);
    lanes[head].room = scratch.take<std::int8_t>(pages * ref.config.format.keys.width);
    most = std::max(most, pages);
    prepare_to_seal(transaction, lane, due);
  }
  if (most == 0) return;

  // A lane's pages are dealt out to a few tasks, each of which factors the moments for itself.
  const Executor& executor = ref.runtime.executor;
  const std::size_t stripes = std::min(most, executor.stripes(lanes.size()));
  const auto choose = [&](std::size_t head) {
    if (ref.config.format.keys.bits == 0 || lanes[head].due.size() == 0) return;
    lanes[head].choose(ref, ref.layer.lanes[head]);
  };
  if (stripes > 1) executor.run(lanes.size(), choose);
  executor.run(lanes.size() * stripes, [&](std::size_t task) {
    if (stripes == 1) choose(task);
    Lane& lane = ref.layer.lanes[task / stripes];
    const auto& [due, balance_of_page, room] = lanes[task / stripes];
    if (due.begin + task % stripes >= due.end) return;
    Scratch own;
    const float* feedback = key_feedback(ref, lane, own.take<float>(feedback_size(ref.config)));
    for (std::size_t i = due.begin + task % stripes; i < due.end; i += stripes) {
      seal_page(ref, lane.pages[i], balance_of_page[i - due.begin], feedback);
    }
  });
}

}  // namespace tightkv::detail
