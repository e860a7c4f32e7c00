#include "lanes/refill.h"

#include "lanes/write.h"

namespace tightkv::detail {
namespace {

/// One open page with the tokens of several, whose keys all have the last one's turn.
NewPage joined(const LayerRef& ref, std::span<const Page> pieces) {
  const LaneFormat& format = ref.config.format;
  Page shape{.first = pieces.front().first,
             .last = pieces.back().last,
             .turn = pieces.back().turn,
             .precision = pieces.back().precision};
  for (const Page& piece : pieces) shape.count += piece.count;
  shape.listed = shape.last - shape.first >= shape.count;
  NewPage whole(ref.runtime.pool, format, shape, true);
  const PageView to(format, whole.page);
  Scratch scratch;
  auto* rows = scratch.take<float>(std::size_t{kPageTokens} * format.keys.width);
  int slot = 0;
  for (const Page& piece : pieces) {
    PageView from(format, piece);
    for (int source = from.start; source < from.stop(); ++source, ++slot) {
      copy_token(from, source, to, slot);
      if (to.listed) to.positions[slot] = from.position(source);
    }
    if (piece.turn == shape.turn && piece.stretch == 1) continue;
    ref.runtime.kernels.decode(from, Side::kKeys, rows);
    store_turned_keys(ref, std::int64_t{piece.turn} - shape.turn, piece.stretch,
                      {rows + std::ptrdiff_t{piece.start} * format.keys.width,
                       std::size_t{piece.count} * format.keys.width},
                      to, slot - piece.count);
  }
  return whole;
}

}  // namespace

int room_at(const LayerConfig& config, const Lane& lane, std::size_t index) {
  if (index == 0) return kPageTokens;
  const Page& before = lane.pages[index - 1];
  const bool is_cut = before.sealed() && before.count < kPageTokens &&
                      before.first >= config.sinks && before.anchors < kMaxAnchors &&
                      before.stretch == 1 && !before.filed;
  return is_cut ? kPageTokens - before.count : kPageTokens;
}

bool fills_a_cut(const LayerConfig& config, const Lane& lane, std::size_t index) {
  const int room = room_at(config, lane, index);
  if (room == kPageTokens) return false;
  const Page& cut = lane.pages[index - 1];
  const Page& page = lane.pages[index];
  return page.count <= room && page.turn == cut.turn && page.stretch == 1 &&
         page.precision == cut.precision;
}

std::size_t end_of_sealing(const LayerConfig& config, const Lane& lane, std::size_t begin,
                           bool& full) {
  const std::vector<Page>& pages = lane.pages;
  const int room = room_at(config, lane, begin);
  int tokens = pages[begin].count;
  std::size_t end = begin + 1;
  while (end < pages.size() && !pages[end].sealed() &&
         pages[end].precision == pages[begin].precision && tokens + pages[end].count <= room) {
    tokens += pages[end++].count;
  }
  full = tokens >= room;
  return end;
}

PageRange join_pieces(const LayerRef& ref, Lane& lane, PageRange due) {
  for (std::size_t i = due.begin; i < due.end; ++i) {
    bool full = false;
    const PageRange run{i, std::min(end_of_sealing(ref.config, lane, i, full), due.end)};
    if (run.size() == 1) continue;
    const std::span<const Page> pieces = std::span(lane.pages).subspan(i, run.size());
    NewPage whole = joined(ref, pieces);
    lane.pages.reserve(lane.pages.size() + 1);
    for (const Page& piece : pieces) ref.runtime.pool.retire(piece.data);
    replace_pages(lane, run, {&whole.page, 1});
    whole.hand_over();
    due.end -= run.size() - 1;
  }
  return due;
}

}  // namespace tightkv::detail
