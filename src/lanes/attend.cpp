#include "lanes/attend.h"

#include "attention/driver.h"
#include "lanes/gather.h"
#include "lanes/rope.h"
#include "lanes/skipping.h"
#include "lanes/summaries.h"

namespace tightkv::detail {
namespace {

/// A block has one head, so it reads one lane.
class LaneSource final : public PageSource {
 public:
  LaneSource(const Runtime& runtime, const LayerConfig& config,
             std::span<const Layer* const> layers, std::span<const LanePass> passes)
      : runtime_(runtime), config_(config), layers_(layers), passes_(passes) {}

  [[nodiscard]] Workload workload(const RowBlock& block) const override {
    // Reading a page costs about what four rows do, and floats cost three times what codes do.
    const LaneFormat& format = config_.format;
    return {pages_seen(block).size(), std::int64_t{block.rows + 4} *
                                          (format.queries().width + format.values.width) *
                                          (format.seals() ? 1 : 3)};
  }

  void accumulate(const RowBlock& block, std::size_t begin, std::size_t end,
                  std::span<const HeadRows> heads) const override {
    const auto& [queries, state] = heads.front();
    const QueryRows rows = queries.for_kernels(config_.rotary());
    QueryRows unedited = rows;
    unedited.bfloat16_unit = queries.bfloat16_unit;
    const std::span<const Page> pages = pages_seen(block);
    if (const PageWeights weights = pass_of(block).weights;
        block.first_row + block.rows > weights.first_row) {
      unedited.page_weights = {weights.data, weights.stride, weights.first_row - block.first_row};
    }
    if (config_.skip_values) {
      attend_skipping(runtime_, config_.format, pages, {begin, end}, unedited, state);
    } else {
      unedited.page_weights = unedited.page_weights.from_page(begin);
      attend_pages(runtime_, config_.format, pages.subspan(begin, end - begin), unedited, state);
    }
    if (begin != 0) return;
    // A summary mixes tokens of many chunks.
    if (block.queries->mask.chunk == 0) {
      attend_to_summaries(runtime_.kernels, config_.format, lane_of(block), rows, state);
    }
    if (!block.queries->mask.sets_sinks_apart()) return;
    if (config_.shift_sinks) turn_towards_sinks(queries);
    for (int i = 0; i < block.rows; ++i) {
      queries.set_sight(i, block.queries->sinks_sight(block.first_row + i));
    }
    const Lane& lane = lane_of(block);
    runtime_.kernels.attend(config_.format,
                            std::span(lane.pages).first(pages_before(lane, config_.sinks)), rows,
                            state);
  }

  [[nodiscard]] bool sees_a_token(const RowBlock& block, std::int64_t row) const override {
    const auto holds_any = [&](const Sight& sight) {
      return count_held(config_.format, lane_of(block), {sight.oldest, sight.newest + 1}) != 0;
    };
    const Queries& queries = *block.queries;
    return holds_any(queries.sight(row)) ||
           (queries.mask.sets_sinks_apart() && holds_any(queries.sinks_sight(row)));
  }

 private:
  [[nodiscard]] const Lane& lane_of(const RowBlock& block) const {
    return layers_[block.sequence]->lanes[block.first_head];
  }

  [[nodiscard]] LanePass pass_of(const RowBlock& block) const {
    return passes_.empty() ? LanePass{}
                           : passes_[block.sequence * config_.heads + block.first_head];
  }

  [[nodiscard]] std::span<const Page> pages_seen(const RowBlock& block) const {
    if (const std::span<const Page> chosen = pass_of(block).pages; !chosen.empty()) return chosen;
    const Lane& lane = lane_of(block);
    const Sight sight = block.sight();
    const std::size_t begin = page_reaching(lane, sight.oldest);
    const std::size_t end = std::max(pages_before(lane, sight.newest + 1), begin);
    return std::span(lane.pages).subspan(begin, end - begin);
  }

  /// Moving the sinks up to the window is the same as moving the query back by as much.
  void turn_towards_sinks(const LoadedQueries& queries) const {
    Scratch scratch;
    Turn turn{};
    for (int row = 0; row < queries.count; ++row) {
      if (row == 0 || queries.oldest[row] != queries.oldest[row - 1]) {
        const std::int64_t gap = queries.oldest[row] - config_.sinks;
        turn = Turn::by(*config_.rope, -static_cast<double>(gap), scratch);
      }
      turn.apply(queries.row(row));
    }
  }

  const Runtime& runtime_;
  const LayerConfig& config_;
  std::span<const Layer* const> layers_;
  std::span<const LanePass> passes_;
};

}  // namespace

void attend_lanes(Runtime& runtime, const LayerConfig& config, std::span<const Layer* const> layers,
                  std::span<const Queries> queries, const SoftmaxOutput& output,
                  std::span<const LanePass> passes, SideTasks* side_tasks) {
  Scratch scratch;
  run_attention(runtime.kernels, runtime.executor,
                plan_blocks(queries, config.heads, PageOrder::kByHead, scratch),
                LaneSource(runtime, config, layers, passes), output, side_tasks);
}

}  // namespace tightkv::detail
