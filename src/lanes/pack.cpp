#include "lanes/pack.h"

#include <bit>
#include <functional>
#include <utility>

#include "lanes/filing.h"
#include "lanes/survivors.h"
#include "lanes/tally_block.h"

namespace tightkv::detail {
namespace {

using Token = Survivors::Token;

// Leaving one page part empty is better than rewriting, and so unsharing, this many whole ones.
constexpr int kIntactRunWorthAGap = 8;

/// Fills `pages` with the survivors. Those pages that are not the lane's own go in `made` too.
class Packer {
 public:
  Packer(const LayerRef& ref, const Lane& lane, const Survivors& survivors,
         std::vector<Page>& pages, std::vector<NewPage>& made)
      : ref_(ref),
        survivors_(survivors),
        intact_run_(survivors.pages.size() + 1),
        pages_(pages),
        made_(made) {
    std::vector<int> kept(survivors.pages.size());
    for (const Token& token : survivors.tokens) ++kept[token.page];
    for (std::size_t i = lane.pages.size(); i-- > 0;) {
      if (kept[i] == lane.pages[i].count) intact_run_[i] = intact_run_[i + 1] + 1;
    }
  }

  void run() {
    for (std::span<const Token> rest = survivors_.tokens; !rest.empty();) {
      rest = rest.subspan(add_page(rest));
    }
  }

 private:
  [[nodiscard]] const PageView& source(const Token& token) const {
    return survivors_.pages[token.page];
  }

  [[nodiscard]] bool may_share_a_page(const Token& a, const Token& b) const {
    return source(a).sealed() == source(b).sealed() && a.turn == b.turn &&
           same_balance(source(a).keys.balance, source(b).keys.balance, source(a).keys.width) &&
           (a.position < ref_.config.sinks) == (b.position < ref_.config.sinks);
  }

  [[nodiscard]] bool is_home(int anchor) const { return survivors_.anchors[anchor].home; }

  /// Makes or reuses a page for the first of `tokens`, and returns how many it holds.
  std::size_t add_page(std::span<const Token> tokens) {
    std::vector<int> anchors;
    std::size_t count = 0;
    for (; count < std::min<std::size_t>(tokens.size(), kPageTokens); ++count) {
      const Token& token = tokens[count];
      if (!may_share_a_page(tokens[0], token)) break;
      if (count != 0 && token.slot == source(token).start &&
          intact_run_[token.page] >= kIntactRunWorthAGap)
        break;
      if (!source(token).sealed() ||
          std::find(anchors.begin(), anchors.end(), token.anchor) != anchors.end()) {
        continue;
      }
      if (anchors.size() == kMaxAnchors) break;
      anchors.push_back(token.anchor);
    }
    const Token& first = tokens[0];
    if (intact_run_[first.page] != 0 && first.slot == source(first).start &&
        count == source(first).count) {
      pages_.push_back(source(first));
    } else {
      std::sort(anchors.begin(), anchors.end(), [&](int a, int b) {
        return std::pair(!is_home(a), a) < std::pair(!is_home(b), b);
      });
      write_page(tokens.first(count), anchors);
    }
    return count;
  }

  void write_page(std::span<const Token> tokens, const std::vector<int>& anchors) {
    const auto count = static_cast<int>(tokens.size());
    const Page shape{
        .first = tokens.front().position,
        .last = tokens.back().position,
        .turn = tokens.front().turn,
        .count = static_cast<std::uint8_t>(count),
        .capacity = static_cast<std::uint8_t>(anchors.empty() ? round_up(count, kCapacityStep)
                                                              : kPageTokens),
        .anchors = static_cast<std::uint8_t>(anchors.size()),
        .listed = tokens.back().position - tokens.front().position >= count,
        .balanced = source(tokens.front()).balanced,
        .homes = static_cast<std::uint8_t>(
            std::count_if(anchors.begin(), anchors.end(), [&](int i) { return is_home(i); })),
    };
    made_.emplace_back(ref_.runtime.pool, ref_.config.format, shape, true);
    const PageView page(ref_.config.format, made_.back().page);
    for (int i = 0; i < page.anchors; ++i) store_anchor(page, i, survivors_.anchors[anchors[i]]);
    for (int slot = 0; slot < count; ++slot) {
      const Token& token = tokens[slot];
      copy_token(source(token), token.slot, page, slot);
      if (page.listed) page.positions[slot] = token.position;
      if (page.anchors > 1) {
        page.anchor_ids[slot] =
            std::find(anchors.begin(), anchors.end(), token.anchor) - anchors.begin();
      }
    }
    pages_.push_back(page);
  }

  const LayerRef& ref_;
  const Survivors& survivors_;
  std::vector<int> intact_run_;  // For each source page: how many from it on lose no token.
  std::vector<Page>& pages_;
  std::vector<NewPage>& made_;
};

void pack_tally(Pool& pool, Lane& lane, std::span<const std::uint8_t> keep) {
  if (lane.attachments[kTally] == nullptr) return;
  Scratch scratch;
  const std::span<float> tally = load_tally(lane, lane.tallied, scratch);
  std::size_t kept = 0;
  for (std::size_t i = 0; i < tally.size(); ++i) {
    if (keep[i] != 0) tally[kept++] = tally[i];
  }
  store_tally(pool, lane, tally.first(kept));
}

/// A block that neighbours share counts once.
std::size_t bytes_of(std::span<const Page> pages) {
  std::size_t bytes = 0;
  for_each_shared_run(pages, [&](std::span<const Page> entries) {
    bytes += sizeof(Block) + Pool::size_of(entries.front().data);
  });
  return bytes;
}

/// Copies the flagged tokens of an entry to the same slots of `block`, closing up. Returns their
/// entry there, whose count may be 0.
Page thin_entry(const LaneFormat& format, const Page& entry, const std::uint8_t* keep,
                std::byte* block) {
  Page thinned = entry;
  thinned.data = block;
  thinned.shift = 0;
  thinned.count = 0;
  const PageView from(format, entry);
  const PageView to(format, thinned);
  std::uint64_t held = 0;
  for (int slot = from.start; slot < from.stop(); ++slot) {
    if (keep[slot - from.start] == 0) continue;
    const int target = thinned.stop();
    thinned.last = from.position(slot);
    if (thinned.count++ == 0) thinned.first = thinned.last;
    copy_token(from, slot, to, target);
    if (to.anchors > 1) to.anchor_ids[target] = from.anchor_ids[slot];
    if (to.listed) to.positions[target] = thinned.last;
    if (!to.listed) held |= std::uint64_t{1} << (thinned.last - thinned.first);
  }
  thinned.gaps = held == 0 ? 0 : ~held & (std::bit_floor(held) - 1);
  return thinned;
}

}  // namespace

Packing::Packing(const LayerRef& ref, Lane& lane, std::span<const std::uint8_t> keep)
    : ref_(ref), lane_(lane), keep_(keep) {
  if (std::find(keep.begin(), keep.end(), 0) == keep.end()) {
    pages_ = lane.pages;
    return;
  }
  bring_back(ref, lane, {0, lane.pages.size()});
  Packer(ref, lane, Survivors(ref, lane, keep), pages_, made_).run();
  // Packed pages list their positions and have several anchors, which few evictions do not pay for.
  const std::size_t before = bytes_of(lane.pages);
  if (bytes_of(pages_) > before) thin_in_place();
  bytes_freed_ = before - bytes_of(pages_);
}

/// Each block gives way to one of the same layout, or to none.
void Packing::thin_in_place() {
  const LaneFormat& format = ref_.config.format;
  pages_.clear();
  made_.clear();
  const std::uint8_t* keep = keep_.data();
  for_each_shared_run(lane_.pages, [&](std::span<const Page> entries) {
    const std::uint8_t* flags = keep;
    for (const Page& entry : entries) keep += entry.count;
    const std::ptrdiff_t kept = std::count(flags, keep, 1);
    if (kept == keep - flags) pages_.insert(pages_.end(), entries.begin(), entries.end());
    if (kept == keep - flags || kept == 0) return;
    const Page& copy = made_.emplace_back(ref_.runtime.pool, format, entries.front(), true).page;
    copy_common_parts(PageView(format, entries.front()), PageView(format, copy));
    for (const Page& entry : entries) {
      const Page thinned = thin_entry(format, entry, flags, copy.data);
      if (thinned.count != 0) pages_.push_back(thinned);
      flags += entry.count;
    }
  });
}

void Packing::install() {
  const std::ptrdiff_t kept = std::count(keep_.begin(), keep_.end(), 1);
  if (kept == lane_.held) return;
  Pool& pool = ref_.runtime.pool;
  pack_tally(pool, lane_, keep_);
  std::vector<std::byte*> staying;
  for (const Page& page : pages_) staying.push_back(page.data);
  std::sort(staying.begin(), staying.end(), std::less<>());
  lane_.pages.reserve(pages_.size());

  // Nothing below throws.
  for_each_shared_run(lane_.pages, [&](std::span<const Page> entries) {
    std::byte* block = entries.front().data;
    if (!std::binary_search(staying.begin(), staying.end(), block, std::less<>()))
      pool.retire(block);
  });
  lane_.pages.assign(pages_.begin(), pages_.end());
  lane_.held = kept;
  lane_.attach(pool, kHomeAnchor, nullptr);
  for (NewPage& page : made_) page.hand_over();
}

}  // namespace tightkv::detail
