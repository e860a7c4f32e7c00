#include "lanes/pack.h"

#include <vector>

#include "lanes/survivors.h"

namespace tightkv::detail {
namespace {

using Token = Survivors::Token;

// Leaving one page part empty is better than rewriting, and so unsharing, this many whole ones.
constexpr int kIntactRunWorthAGap = 8;

/// The survivors, on their way into new pages.
class Packer {
 public:
  Packer(const LayerRef& ref, const Lane& lane, const Survivors& survivors)
      : ref_(ref),
        survivors_(survivors),
        intact_run_(survivors.pages.size() + 1),
        reused_(lane.pages.size()) {
    std::vector<int> kept(survivors.pages.size());
    for (const Token& token : survivors.tokens) ++kept[token.page];
    for (std::size_t i = lane.pages.size(); i-- > 0;) {
      if (kept[i] == lane.pages[i].count) intact_run_[i] = intact_run_[i + 1] + 1;
    }
    for (std::span<const Token> rest = survivors.tokens; !rest.empty();) {
      rest = rest.subspan(add_page(rest));
    }
  }

  /// Never throws, given room for `page_count()` pages in the lane's list.
  void install(Lane& lane) {
    for (std::size_t i = 0; i < lane.pages.size(); ++i) {
      if (!reused_[i]) ref_.runtime.pool.retire(lane.pages[i].data);
    }
    lane.pages.assign(pages_.begin(), pages_.end());
    lane.held = std::ssize(survivors_.tokens);
    for (NewPage& page : made_) page.hand_over();
  }

  [[nodiscard]] std::size_t page_count() const { return pages_.size(); }

 private:
  [[nodiscard]] const PageView& source(const Token& token) const {
    return survivors_.pages[token.page];
  }

  [[nodiscard]] bool may_share_a_page(const Token& a, const Token& b) const {
    return source(a).sealed() == source(b).sealed() && a.turn == b.turn &&
           (a.position < ref_.config.sinks) == (b.position < ref_.config.sinks);
  }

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
      reused_[first.page] = true;
      pages_.push_back(source(first));
    } else {
      std::sort(anchors.begin(), anchors.end());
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
        .has_home = !anchors.empty() && anchors.front() == Survivors::kHome,
    };
    made_.emplace_back(ref_.runtime.pool, ref_.config.format, shape, true);
    const PageView page(ref_.config.format, made_.back().page);
    for (int i = 0; i < page.anchors; ++i) store_anchors(page, i, survivors_.anchors[anchors[i]]);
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
  std::vector<bool> reused_;
  std::vector<Page> pages_;
  std::vector<NewPage> made_;
};

void pack_tally(Pool& pool, Lane& lane, std::span<const std::uint8_t> keep) {
  const auto* old = lane.attachment<float>(kTally);
  if (old == nullptr) return;
  keep = keep.first(lane.tallied);
  const std::ptrdiff_t kept = std::count(keep.begin(), keep.end(), 1);
  Pool::NewBlock block = pool.allocate(sizeof(float) * kept);
  auto* tally = reinterpret_cast<float*>(block.get());
  for (std::size_t i = 0; i < keep.size(); ++i) {
    if (keep[i] != 0) *tally++ = old[i];
  }
  lane.attach(pool, kTally, std::move(block));
  lane.tallied = kept;
}

}  // namespace

void keep_tokens(const LayerRef& ref, Lane& lane, std::span<const std::uint8_t> keep) {
  if (std::find(keep.begin(), keep.end(), 0) == keep.end()) return;
  pack_tally(ref.runtime.pool, lane, keep);
  const Survivors survivors(ref, lane, keep);
  Packer packer(ref, lane, survivors);
  lane.pages.reserve(packer.page_count());
  packer.install(lane);
}

}  // namespace tightkv::detail
