#include "lanes/seal.h"

#include <bit>
#include <cstring>

#include "lanes/balance.h"
#include "lanes/refill.h"
#include "lanes/repack.h"
#include "lanes/rounding.h"
#include "lanes/survivors.h"

namespace tightkv::detail {
namespace {

/// Tokens that fill a cut page use its anchor, unless that raises their squared error by more.
constexpr double kMostErrorOfSharing = 1.25;

/// Its anchor is `given`, or else the mean of its tokens.
NewPage sealed_form(const LayerRef& ref, const Page& page, const std::int8_t* balance,
                    const float* key_feedback, const Anchor* given = nullptr) {
  const LaneFormat format = ref.config.format.at(page.precision);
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
  if (given != nullptr) store_anchor(to, 0, *given);
  encode_page(ref.runtime.kernels, format, from, to, key_feedback, given != nullptr);
  return sealed;
}

void seal_page(const LayerRef& ref, Page& page, const std::int8_t* balance,
               const float* key_feedback) {
  sealed_form(ref, page, balance, key_feedback).replace(page, ref.runtime.pool);
}

/// A token's error is in proportion to its scale.
double squared_error(const SideView& side, int tokens) {
  double sum = 0;
  for (int slot = 0; side.bits != 0 && slot < tokens; ++slot) {
    const double scale = std::bit_cast<float>(std::uint32_t{side.scales[slot]} << 16);
    sum += scale * scale;
  }
  return sum;
}

/// Seals the page at `index` into the one before it, and leaves that one empty.
void fill_cut(const LayerRef& ref, Lane& lane, std::size_t index, const std::int8_t* balance,
              const float* key_feedback) {
  const LaneFormat& format = ref.config.format;
  Page& cut = lane.pages[index - 1];
  Page& open = lane.pages[index];
  NewPage own = sealed_form(ref, open, balance, key_feedback);
  if (!may_share_a_block(ref.config, cut, own.page)) return own.replace(open, ref.runtime.pool);
  const PageView old(format, cut);
  const Anchor anchor = anchor_in(old, old.anchor_of(old.stop() - 1));
  const NewPage sharing = sealed_form(ref, open, balance, key_feedback, &anchor);
  const auto shares_well = [&](Side side) {
    return squared_error(side_of(PageView(format, sharing.page), side), open.count) <=
           kMostErrorOfSharing *
               squared_error(side_of(PageView(format, own.page), side), open.count);
  };
  const bool shares = shares_well(Side::kKeys) && shares_well(Side::kValues);
  std::vector<Page> merged;
  Pool::NewBlock block =
      merge_entries(ref, std::array{cut, shares ? sharing.page : own.page}, merged);
  ref.runtime.pool.retire(cut.data);
  ref.runtime.pool.retire(open.data);
  cut = {};
  open = merged.front();
  static_cast<void>(block.release());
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
  bool fills;             // Whether the first page does, a cut.
  std::int8_t** of_page;  // [pages due], null at first.
  std::int8_t* room;      // [pages due][key width]
};

/// Seals the pages that `find_due` names in each lane. Returns whether there were any.
bool seal_pages(Transaction& transaction, const LayerRef& ref,
                PageRange (*find_due)(const LayerRef&, const Lane&)) {
  if (!ref.config.format.seals()) return false;
  Scratch scratch;
  const std::span<Balances> lanes = scratch.span<Balances>(ref.config.heads);
  std::size_t most = 0;
  for (std::size_t head = 0; head < lanes.size(); ++head) {
    Lane& lane = ref.layer.lanes[head];
    PageRange& due = lanes[head].due = find_due(ref, lane);
    if (due.size() == 0) continue;
    prepare_to_seal(transaction, lane, due);
    due = join_pieces(ref, lane, due);
    lanes[head].fills = fills_a_cut(ref.config, lane, due.begin);
    if (lanes[head].fills) transaction.edit(lane, due.begin - 1);
    const std::size_t pages = due.size();
    lanes[head].of_page = scratch.zeros<std::int8_t*>(pages);
    lanes[head].room = scratch.take<std::int8_t>(pages * ref.config.format.keys.width);
    most = std::max(most, pages);
  }
  if (most == 0) return false;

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
    const auto& [due, fills, balance_of_page, room] = lanes[task / stripes];
    if (due.begin + task % stripes >= due.end) return;
    Scratch own;
    const float* feedback = key_feedback(ref, lane, own.take<float>(feedback_size(ref.config)));
    for (std::size_t i = due.begin + task % stripes; i < due.end; i += stripes) {
      if (fills && i == due.begin) {
        fill_cut(ref, lane, i, balance_of_page[0], feedback);
      } else {
        seal_page(ref, lane.pages[i], balance_of_page[i - due.begin], feedback);
      }
    }
  });
  for (std::size_t head = 0; head < lanes.size(); ++head) {
    if (lanes[head].due.size() == 0 || !lanes[head].fills) continue;
    Lane& lane = ref.layer.lanes[head];
    const std::size_t cut = lanes[head].due.begin - 1;
    if (lane.pages[cut].count == 0) replace_pages(lane, {cut, cut + 1}, {});
  }
  return true;
}

/// The first run of open pages that no later step would seal.
PageRange first_stragglers(const LayerRef& ref, const Lane& lane) {
  const std::vector<Page>& pages = lane.pages;
  const std::size_t old = page_reaching(lane, ref.layer.length - ref.config.recent);
  std::size_t begin = pages_before(lane, ref.config.sinks);
  while (begin < old && !pages[begin].may_seal()) ++begin;
  std::size_t end = begin;
  while (end < old && pages[end].may_seal()) ++end;
  return end < old ? PageRange{begin, end} : pages_due(ref, lane);
}

}  // namespace

PageRange pages_due(const LayerRef& ref, const Lane& lane) {
  const std::vector<Page>& pages = lane.pages;
  const std::size_t old = page_reaching(lane, ref.layer.length - ref.config.recent);
  PageRange due{old, old};
  while (due.begin != 0 && pages[due.begin - 1].may_seal() &&
         pages[due.begin - 1].first >= ref.config.sinks) {
    --due.begin;
  }
  for (due.end = due.begin; due.end < old;) {
    bool full = false;
    const std::size_t next = end_of_sealing(ref.config, lane, due.end, full);
    if (next > old || (next == pages.size() && !full)) break;
    due.end = next;
  }
  return due;
}

bool seals_alone(const LayerConfig& config, const Lane& lane, const PageRange& due) {
  return due.size() == 0 || (due.size() == 1 && !fills_a_cut(config, lane, due.begin));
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
  seal_pages(transaction, ref, pages_due);
}

void seal_stragglers(Transaction& transaction, const LayerRef& ref) {
  while (seal_pages(transaction, ref, first_stragglers)) {
  }
}

}  // namespace tightkv::detail
