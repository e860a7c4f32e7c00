#include "eviction/tally.h"

#include "eviction/undo.h"
#include "lanes/gather.h"

namespace tightkv::detail {

void fold_page_weights(std::span<const Page> pages, const float* weights, Reduction reduction,
                       float* scores) {
  for (const Page& page : pages) {
    for (int i = 0; i < page.count; ++i) {
      const float weight = weights[page.start + i];
      const float old = std::abs(scores[i]);
      scores[i] = std::copysign(reduction == Reduction::kSum ? old + weight : std::max(old, weight),
                                scores[i]);
    }
    scores += page.count;
    weights += kPageTokens;
  }
}

void read_tally(const Lane& lane, std::span<float> scores) {
  for (std::int64_t i = 0; i < lane.tallied; ++i) scores[i] = std::abs(tally_entry(lane, i));
}

void tally_rows(const LayerRef& ref, const Queries& queries, std::int64_t rows, const Tallying& how,
                const WeighRows& weigh) {
  constexpr std::int64_t kRows = LoadedQueries::kMostRows;
  constexpr std::int64_t kPairsWorthThreads = 1 << 13;  // Of a query row and a token.
  std::vector<Lane>& lanes = ref.layer.lanes;
  const auto weighed = [&](const Lane& lane) {
    return std::span(lane.pages).last(std::min(how.pages, lane.pages.size()));
  };
  // A lane's blocks of rows are dealt out to a few tasks, each with weights of its own.
  const auto stripes =
      std::min<std::size_t>(ceil_div(rows, kRows), ref.runtime.executor.stripes(lanes.size()));
  Scratch scratch;
  const auto weights = scratch.span<std::span<float>>(lanes.size() * stripes);
  std::int64_t held = 0;
  for (std::size_t task = 0; task < weights.size(); ++task) {
    const std::size_t slots = weighed(lanes[task / stripes]).size() * kPageTokens;
    weights[task] = {scratch.zeros<float>(slots), slots};
    held += lanes[task / stripes].held;
  }
  const bool worth_threads = held >= kPairsWorthThreads / rows;
  ref.runtime.executor.run_if(worth_threads, weights.size(), [&](std::size_t task) {
    const auto head = static_cast<int>(task / stripes);
    const auto step = static_cast<std::int64_t>(stripes) * kRows;
    for (auto row = static_cast<std::int64_t>(task % stripes) * kRows; row < rows; row += step) {
      weigh(head, row, static_cast<int>(std::min(kRows, rows - row)),
            lanes[head].pages.size() - weighed(lanes[head]).size(), weights[task].data());
    }
    for (float& weight : weights[task].first(how.coarse ? weights[task].size() : 0))
      weight = std::bit_cast<float>(std::bit_cast<std::uint32_t>(weight) & 0xFFFF0000U);
  });

  ref.runtime.executor.run_if(worth_threads, lanes.size(), [&](std::size_t head) {
    Lane& lane = lanes[head];
    Scratch own;
    const std::span<float> tally = load_tally(lane, lane.held, own);
    const std::int64_t older = std::max<std::int64_t>(lane.held - queries.tokens(), 0);
    std::fill(tally.begin() + std::max(older, lane.tallied), tally.end(), 0.0F);
    std::int64_t first = lane.held;
    for (const Page& page : weighed(lane)) first -= page.count;
    for (const std::span<float> stripe : weights.subspan(head * stripes, stripes)) {
      fold_page_weights(weighed(lane), stripe.data(), how.reduction, tally.data() + first);
    }
    note_tally_changes(ref, lane, ref.layer.length - queries.tokens(), {first, older},
                       tally.data());
    store_tally(ref.runtime.pool, lane, tally);
  });
}

void tally_attention(const LayerRef& ref, const Queries& queries, Reduction reduction,
                     const QueryMover* mover) {
  const auto weigh = [&](int head, std::int64_t first_row, int rows, std::size_t /*first_page*/,
                         float* weights) {
    Scratch scratch;
    const LoadedQueries block(ref.runtime.kernels, queries, head, first_row, rows, scratch);
    for (int i = 0; mover != nullptr && i < rows; ++i) {
      const std::int64_t further = mover->move((first_row + i) / queries.group, block.row(i));
      block.set_sight(i, {0, std::min(block.newest[i] + further, queries.length - 1)});
    }
    weigh_pages(ref, ref.layer.lanes[head].pages, block.for_kernels(ref.config.rotary()), reduction,
                weights);
  };
  tally_rows(ref, queries, queries.rows(), {reduction}, std::cref(weigh));
}

}  // namespace tightkv::detail
