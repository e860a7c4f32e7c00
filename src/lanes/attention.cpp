#include "lanes/attention.h"

#include "lanes/rope.h"
#include "lanes/schedule.h"

namespace tightkv::detail {
namespace {

/// The query rows of one Job.
struct RowBlock {
  const AttentionPart* part;
  int head;
  std::int64_t first_row;
  int rows;
  std::size_t first_page;  // On a layer with a window, the sinks come before it.

  [[nodiscard]] const Lane& lane() const { return part->layer->lanes[head]; }

  [[nodiscard]] std::int64_t token(int row) const {
    return (first_row + row) / part->queries.group;
  }

  [[nodiscard]] std::int64_t newest(int row) const {
    return part->queries.newest_seen(part->layer->length, token(row));
  }

  [[nodiscard]] std::int64_t oldest(const LayerConfig& config, int row) const {
    return part->queries.oldest_seen(config, part->layer->length, token(row));
  }
};

class AttentionCall {
 public:
  AttentionCall(Runtime& runtime, const LayerConfig& config, const SoftmaxOutput& output)
      : runtime_(runtime), config_(config), output_(output) {}

  void run(std::span<const AttentionPart> parts) {
    Scratch scratch;
    list_jobs(parts, scratch);
    const Schedule schedule = make_schedule(jobs_, runtime_.executor.threads(), scratch);

    // A job that is split leaves a state for each of its segments, to be merged afterwards.
    const std::span<SoftmaxState> partials = scratch.span<SoftmaxState>(schedule.segments.size());
    for (std::size_t i = 0; i < partials.size(); ++i) {
      const Segment& segment = schedule.segments[i];
      partials[i] = is_whole(segment) ? SoftmaxState{} : empty_state(segment, scratch);
    }
    runtime_.executor.run(schedule.shares(), [&](std::size_t share) {
      for (auto i = schedule.share_starts[share]; i < schedule.share_starts[share + 1]; ++i) {
        const Segment& segment = schedule.segments[i];
        Scratch own;
        const SoftmaxState state = is_whole(segment) ? empty_state(segment, own) : partials[i];
        accumulate(segment, state, own);
        if (is_whole(segment)) finish(blocks_[segment.job], state);
      }
    });
    for (std::size_t i = 0; i < partials.size(); ++i) {
      const Segment& segment = schedule.segments[i];
      if (segment.begin == 0) continue;
      partials[i].merge(partials[i - 1]);
      if (segment.end == jobs_[segment.job].pages) finish(blocks_[segment.job], partials[i]);
    }
  }

 private:
  void list_jobs(std::span<const AttentionPart> parts, Scratch& scratch) {
    std::size_t count = 0;
    for (const AttentionPart& part : parts) {
      count += ceil_div(part.queries.rows(), LoadedQueries::kMostRows) * config_.heads;
    }
    blocks_ = scratch.span<RowBlock>(count);
    jobs_ = scratch.span<Job>(count);
    std::size_t next = 0;
    for (const AttentionPart& part : parts) {
      const std::int64_t rows = part.queries.rows();
      for (int head = 0; head < config_.heads; ++head) {
        for (std::int64_t row = 0; row < rows; row += LoadedQueries::kMostRows, ++next) {
          const auto taken = std::min<std::int64_t>(LoadedQueries::kMostRows, rows - row);
          blocks_[next] = {&part, head, row, static_cast<int>(taken), 0};
          jobs_[next] = locate_pages(blocks_[next]);
        }
      }
    }
  }

  Job locate_pages(RowBlock& block) const {
    if (config_.window != 0) {
      block.first_page = page_reaching(block.lane(), block.oldest(config_, 0));
    }
    const std::size_t end = pages_before(block.lane(), block.newest(block.rows - 1) + 1);
    // Reading a page costs about what four rows do, and floats cost three times what codes do.
    const LaneFormat& format = config_.format;
    return {std::max(end, block.first_page) - block.first_page,
            std::int64_t{block.rows + 4} * (format.keys.width + format.values.width) *
                (format.seals() ? 1 : 3)};
  }

  [[nodiscard]] bool is_whole(const Segment& segment) const {
    return segment.end - segment.begin == jobs_[segment.job].pages;
  }

  SoftmaxState empty_state(const Segment& segment, Scratch& scratch) const {
    return SoftmaxState::empty(scratch, blocks_[segment.job].rows, config_.format.values.width);
  }

  void accumulate(const Segment& segment, const SoftmaxState& state, Scratch& scratch) const {
    const RowBlock& block = blocks_[segment.job];
    const std::span<const Page> pages = block.lane().pages;
    LoadedQueries queries({runtime_, config_, *block.part->layer}, block.part->queries, block.head,
                          block.first_row, block.rows, scratch);
    runtime_.kernels.attend(
        config_.format,
        pages.subspan(block.first_page + segment.begin, segment.end - segment.begin), queries.rows,
        state);
    if (config_.window == 0 || config_.sinks == 0 || segment.begin != 0) return;
    if (config_.shift_sinks) turn_towards_sinks(queries, scratch);
    std::fill_n(queries.oldest, block.rows, 0);
    runtime_.kernels.attend(config_.format, pages.first(pages_before(block.lane(), config_.sinks)),
                            queries.rows, state);
  }

  /// Moving the sinks up to the window is the same as moving the query back by as much.
  void turn_towards_sinks(const LoadedQueries& queries, Scratch& scratch) const {
    Turn turn{};
    for (int row = 0; row < queries.rows.count; ++row) {
      if (row == 0 || queries.oldest[row] != queries.oldest[row - 1]) {
        const std::int64_t gap = queries.oldest[row] - config_.sinks;
        turn = Turn::by(*config_.rope, -static_cast<double>(gap), scratch);
      }
      turn.apply(queries.row(row));
    }
  }

  void finish(const RowBlock& block, const SoftmaxState& state) const {
    const int group = block.part->queries.group;
    for (int row = 0; row < block.rows; ++row) {
      const std::int64_t token = block.part->first_token + block.token(row);
      const std::int64_t head = std::int64_t{block.head} * group + (block.first_row + row) % group;
      // A row that sees a token has no weight only if every logit overflowed to -infinity.
      if (state.sum[row] == 0 && sees_a_token(block, row)) {
        refuse_overflow(token, head);
      }
      output_.write(runtime_.kernels, state, row, token, head);
    }
  }

  [[nodiscard]] bool sees_a_token(const RowBlock& block, int row) const {
    const Lane& lane = block.lane();
    const std::int64_t position = block.newest(row);
    const std::size_t pages = pages_before(lane, position + 1);
    if (pages == 0) return false;
    const PageView last(config_.format, lane.pages[pages - 1]);
    return lane.pages.front().first < config_.sinks ||
           last.position(last.count_before(position + 1) - 1) >= block.oldest(config_, row);
  }

  Runtime& runtime_;
  const LayerConfig& config_;
  const SoftmaxOutput& output_;
  std::span<RowBlock> blocks_;
  std::span<Job> jobs_;
};

}  // namespace

void attend_pages(Runtime& runtime, const LayerConfig& config, std::span<const AttentionPart> parts,
                  const SoftmaxOutput& output) {
  AttentionCall(runtime, config, output).run(parts);
}

}  // namespace tightkv::detail
