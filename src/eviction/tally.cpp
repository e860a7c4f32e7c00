#include "eviction/tally.h"

namespace tightkv::detail {

void fold_page_weights(const Lane& lane, const float* weights, Reduction reduction, float* scores) {
  for (const Page& page : lane.pages) {
    for (int i = 0; i < page.count; ++i) {
      const float weight = weights[page.start + i];
      scores[i] = reduction == Reduction::kSum ? scores[i] + weight : std::max(scores[i], weight);
    }
    scores += page.count;
    weights += kPageTokens;
  }
}

void read_tally(const Lane& lane, std::span<float> scores) {
  std::copy_n(lane.attachment<float>(kTally), lane.tallied, scores.begin());
}

void tally_rows(const LayerRef& ref, std::int64_t rows, Reduction reduction,
                const WeighRows& weigh) {
  constexpr std::int64_t kRows = LoadedQueries::kMostRows;
  constexpr std::int64_t kPairsWorthThreads = 1 << 13;  // Of a query row and a token.
  std::vector<Lane>& lanes = ref.layer.lanes;
  // A lane's blocks of rows are dealt out to a few tasks, each with weights of its own.
  const auto stripes =
      std::min<std::size_t>(ceil_div(rows, kRows), ref.runtime.executor.stripes(lanes.size()));
  Scratch scratch;
  const std::span<float*> weights = scratch.span<float*>(lanes.size() * stripes);
  std::int64_t held = 0;
  for (std::size_t task = 0; task < weights.size(); ++task) {
    weights[task] = scratch.zeros<float>(lanes[task / stripes].pages.size() * kPageTokens);
    held += lanes[task / stripes].held;
  }
  const bool worth_threads = held >= kPairsWorthThreads / rows;
  ref.runtime.executor.run_if(worth_threads, weights.size(), [&](std::size_t task) {
    const auto head = static_cast<int>(task / stripes);
    const auto step = static_cast<std::int64_t>(stripes) * kRows;
    for (auto row = static_cast<std::int64_t>(task % stripes) * kRows; row < rows; row += step) {
      weigh(head, row, static_cast<int>(std::min(kRows, rows - row)), weights[task]);
    }
  });

  for (std::size_t head = 0; head < lanes.size(); ++head) {
    Lane& lane = lanes[head];
    Pool::NewBlock block = ref.runtime.pool.allocate_zeroed(sizeof(float) * lane.held);
    const std::span<float> tally(reinterpret_cast<float*>(block.get()), lane.held);
    read_tally(lane, tally);
    for (const float* stripe : weights.subspan(head * stripes, stripes)) {
      fold_page_weights(lane, stripe, reduction, tally.data());
    }
    lane.attach(ref.runtime.pool, kTally, std::move(block));
    lane.tallied = lane.held;
  }
}

void tally_attention(const LayerRef& ref, const Queries& queries, Reduction reduction,
                     const QueryMover* mover) {
  const auto weigh = [&](int head, std::int64_t first_row, int rows, float* weights) {
    Scratch scratch;
    const LoadedQueries block(ref.runtime.kernels, queries, head, first_row, rows, scratch);
    for (int i = 0; mover != nullptr && i < rows; ++i) {
      const std::int64_t further = mover->move((first_row + i) / queries.group, block.row(i));
      block.set_sight(i, {0, std::min(block.newest[i] + further, queries.length - 1)});
    }
    ref.runtime.kernels.weigh(ref.config.format, ref.layer.lanes[head].pages,
                              block.for_kernels(ref.config.rotary()), reduction, weights);
  };
  tally_rows(ref, queries.rows(), reduction, std::cref(weigh));
}

}  // namespace tightkv::detail
