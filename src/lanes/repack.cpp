#include "lanes/repack.h"

#include <array>
#include <bit>

#include "lanes/survivors.h"

namespace tightkv::detail {
namespace {

/// A block with more tokens moves only to let short neighbours meet.
constexpr int kMostInAShortBlock = 52;

/// Cutting an entry copies its anchor, which fewer tokens than this do not pay for.
constexpr int kFewestInAPart = 16;

/// How many blocks on each side of an edit may be packed with it.
constexpr int kNeighbours = 4;

/// The different anchors that the tokens of some entries use.
class AnchorSet {
 public:
  explicit AnchorSet(const LaneFormat& format) : format_(format) {}

  /// Returns false if they are then too many for a page.
  bool add(const PageView& page) {
    std::uint32_t used = page.anchors == 1 ? 1 : 0;
    for (int slot = page.start; page.anchors > 1 && slot < page.stop(); ++slot)
      used |= 1U << page.anchor_ids[slot];
    for (; used != 0; used &= used - 1) {
      const Anchor anchor = anchor_in(page, std::countr_zero(used));
      if (index_of(anchor) != count_) continue;
      if (count_ == kMaxAnchors) return false;
      anchors_[count_++] = anchor;
      if (anchor.home) std::swap(anchors_[homes_++], anchors_[count_ - 1]);
    }
    return true;
  }

  /// `count()` if it is not among them.
  [[nodiscard]] int index_of(const Anchor& anchor) const {
    int index = 0;
    while (index < count_ && !same_anchor(format_, anchor, anchors_[index])) ++index;
    return index;
  }

  [[nodiscard]] int count() const { return count_; }
  [[nodiscard]] int homes() const { return homes_; }
  [[nodiscard]] const Anchor& operator[](int index) const { return anchors_[index]; }

 private:
  const LaneFormat& format_;
  std::array<Anchor, kMaxAnchors> anchors_{};  // Homes first.
  int count_ = 0;
  int homes_ = 0;
};

int tokens_in(std::span<const Page> entries) {
  int tokens = 0;
  for (const Page& entry : entries) tokens += entry.count;
  return tokens;
}

bool moved_alike(const Page& a, const Page& b) {
  return a.turn == b.turn && a.stretch == b.stretch;
}

/// The block that holds the tokens of `entries`. Adds their anchors to `anchors`.
Page merged_shape(const LaneFormat& format, std::span<const Page> entries, AnchorSet& anchors) {
  Page shape{.balanced = entries.front().balanced, .precision = entries.front().precision};
  for (std::size_t i = 0; i < entries.size(); ++i) {
    const Page& entry = entries[i];
    anchors.add(PageView(format, entry));
    shape.listed =
        shape.listed || entry.last - entry.first >= entry.count ||
        (i != 0 && moved_alike(entries[i - 1], entry) && entries[i - 1].last + 1 != entry.first);
  }
  shape.anchors = static_cast<std::uint8_t>(anchors.count());
  shape.homes = static_cast<std::uint8_t>(anchors.homes());
  if (!shape.sealed())
    shape.capacity = static_cast<std::uint8_t>(round_up(tokens_in(entries), kCapacityStep));
  return shape;
}

std::size_t end_of_block(const std::vector<Page>& pages, std::size_t begin) {
  std::size_t end = begin + 1;
  while (end < pages.size() && pages[end].data == pages[begin].data) ++end;
  return end;
}

std::size_t start_of_block(const std::vector<Page>& pages, std::size_t index) {
  while (index != 0 && pages[index - 1].data == pages[index].data) --index;
  return index;
}

/// Deals the tokens of some entries out to as few blocks as it can, in order.
class Repacking {
 public:
  Repacking(const LaneFormat& format, std::span<const Page> entries) : format_(format) {
    parts_.reserve(2 * entries.size());
    starts_.push_back(0);
    for (const Page& entry : entries) add(entry);
    starts_.push_back(parts_.size());
  }

  [[nodiscard]] std::size_t blocks() const { return starts_.size() - 1; }
  [[nodiscard]] std::span<const Page> block(std::size_t index) const {
    return std::span(parts_).subspan(starts_[index], starts_[index + 1] - starts_[index]);
  }

  [[nodiscard]] std::size_t bytes() const {
    std::size_t total = 0;
    for (std::size_t i = 0; i < blocks(); ++i) {
      AnchorSet anchors(format_);
      total += sizeof(Block) + PageLayout(format_, merged_shape(format_, block(i), anchors)).bytes;
    }
    return total;
  }

 private:
  void add(const Page& entry) {
    const PageView view(format_, entry);
    const int fewest = entry.sealed() ? kFewestInAPart : 1;
    const int taken = entry.count <= room_ ? entry.count : std::min(room_, entry.count - fewest);
    const bool joins = (taken == entry.count || taken >= fewest) && anchors_->add(view);
    if (joins) {
      parts_.push_back(view.slots(view.start, view.start + taken));
      room_ -= taken;
      if (taken == entry.count) return;
    }
    starts_.push_back(parts_.size());
    parts_.push_back(view.slots(view.start + (joins ? taken : 0), view.stop()));
    anchors_.emplace(format_).add(PageView(format_, parts_.back()));
    room_ = kPageTokens - parts_.back().count;
  }

  const LaneFormat& format_;
  std::vector<Page> parts_;
  std::vector<std::size_t> starts_;            // Of each block, in `parts_`; and its size.
  std::optional<AnchorSet> anchors_{format_};  // Of the last block.
  int room_ = kPageTokens;
};

/// From a short block to the last one that can be packed with it, past single blocks that are not.
std::size_t end_of_short_blocks(const LayerConfig& config, const std::vector<Page>& pages,
                                std::size_t begin, std::size_t limit) {
  std::size_t end = begin;
  for (std::size_t at = begin; at < limit;) {
    const std::size_t next = end_of_block(pages, at);
    const bool is_short = tokens_in(std::span(pages).subspan(at, next - at)) <= kMostInAShortBlock;
    // The table's tests come first, since the others read the pages' own memory.
    if ((!is_short && (at != end || at == begin)) ||
        !may_share_a_block(config, pages[begin], pages[at]) ||
        !may_share_a_block(config, pages[begin], pages[next - 1])) {
      break;
    }
    if (is_short) end = next;
    at = next;
  }
  return end;
}

/// What dropping the entries would free. Blocks that a fork holds too would stay.
std::size_t bytes_held_alone(Pool& pool, std::span<const Page> entries) {
  std::size_t bytes = 0;
  for_each_shared_run(entries, [&](std::span<const Page> run) {
    std::byte* block = run.front().data;
    if (!pool.shared(block, run.size())) bytes += sizeof(Block) + Pool::size_of(block);
  });
  return bytes;
}

/// Returns how many entries the range has afterwards.
std::size_t pack_if_smaller(Transaction& transaction, const LayerRef& ref, Lane& lane,
                            const PageRange& range) {
  const std::span<const Page> old = std::span(lane.pages).subspan(range.begin, range.size());
  const bool one_block = old.front().data == old.back().data;
  if (one_block && old.front().sealed()) return old.size();
  const Repacking packing(ref.config.format, old);
  if (packing.bytes() >= bytes_held_alone(ref.runtime.pool, old)) return old.size();

  std::vector<Page> merged;
  std::vector<Pool::NewBlock> blocks;
  blocks.reserve(packing.blocks());
  for (std::size_t i = 0; i < packing.blocks(); ++i)
    blocks.push_back(merge_entries(ref, packing.block(i), merged));
  transaction.edit(lane, range.begin);
  replace_pages(lane, range, merged);
  for (Pool::NewBlock& block : blocks) static_cast<void>(block.release());
  return merged.size();
}

}  // namespace

bool may_share_a_block(const LayerConfig& config, const Page& a, const Page& b) {
  if (a.sealed() != b.sealed() || a.precision != b.precision || a.balanced != b.balanced ||
      std::min(a.first, b.first) < config.sinks || a.filed || b.filed) {
    return false;
  }
  return !a.balanced ||
         same_balance(PageView(config.format, a).keys.balance,
                      PageView(config.format, b).keys.balance, config.format.keys.width);
}

Pool::NewBlock merge_entries(const LayerRef& ref, std::span<const Page> entries,
                             std::vector<Page>& merged) {
  const LaneFormat& format = ref.config.format;
  AnchorSet anchors(format);
  NewPage made(ref.runtime.pool, format, merged_shape(format, entries, anchors), true);
  const PageView to(format, made.page);
  for (int i = 0; i < anchors.count(); ++i) store_anchor(to, i, anchors[i]);
  int slot = 0;
  for (const Page& entry : entries) {
    if (slot == 0 || !moved_alike(merged.back(), entry)) {
      Page& next = merged.emplace_back(made.page);
      next.first = entry.first;
      next.turn = entry.turn;
      next.stretch = entry.stretch;
      next.start = static_cast<std::uint8_t>(slot);
    }
    merged.back().last = entry.last;
    merged.back().count += entry.count;
    const PageView from(format, entry);
    std::array<int, kMaxAnchors> ids{};
    for (int i = 0; to.anchors > 1 && i < from.anchors; ++i)
      ids[i] = anchors.index_of(anchor_in(from, i));
    for (int source = from.start; source < from.stop(); ++source, ++slot) {
      copy_token(from, source, to, slot);
      if (to.listed) to.positions[slot] = from.position(source);
      if (to.anchors > 1)
        to.anchor_ids[slot] = static_cast<std::uint8_t>(ids[from.anchor_of(source)]);
    }
  }
  return std::move(made.block);
}

void repack(Transaction& transaction, const LayerRef& ref, Lane& lane, const PageRange& range) {
  const std::vector<Page>& pages = lane.pages;
  if (pages.empty()) return;
  std::size_t begin = start_of_block(pages, std::min(range.begin, pages.size() - 1));
  std::size_t limit = std::min(range.end, pages.size());
  for (int i = 0; i < kNeighbours; ++i) {
    if (begin != 0) begin = start_of_block(pages, begin - 1);
    if (limit < pages.size()) limit = end_of_block(pages, limit);
  }
  while (begin < limit) {
    const std::size_t end = end_of_short_blocks(ref.config, pages, begin, limit);
    if (end == begin) {
      begin = end_of_block(pages, begin);
      continue;
    }
    const std::size_t entries = pack_if_smaller(transaction, ref, lane, {begin, end});
    limit = std::max(limit, end) - (end - begin) + entries;
    begin += entries;
  }
}

}  // namespace tightkv::detail
