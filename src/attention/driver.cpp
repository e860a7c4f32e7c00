#include "attention/driver.h"

#include <memory>

namespace tightkv::detail {
namespace {

/// A block's softmax has the rows of its first head, then those of the next.
class Driver {
 public:
  Driver(const Kernels& kernels, std::span<const RowBlock> plan, const PageSource& source,
         const SoftmaxOutput& output)
      : kernels_(kernels), plan_(plan), source_(source), output_(output) {}

  void run(const Executor& executor) const {
    Scratch scratch;
    const std::span<Workload> work = scratch.span<Workload>(plan_.size());
    for (std::size_t i = 0; i < work.size(); ++i) work[i] = source_.workload(plan_[i]);
    const Schedule schedule = make_schedule(work, executor.threads(), scratch);
    const std::span<const Segment> segments = schedule.segments;
    const auto is_last = [&](const Segment& segment) {
      return segment.end == work[segment.block].pages;
    };
    const auto is_whole = [&](const Segment& segment) {
      return segment.begin == 0 && is_last(segment);
    };

    // A block that is split leaves a state for each of its segments, to be merged afterwards.
    const std::span<SoftmaxState> partials = scratch.span<SoftmaxState>(segments.size());
    for (std::size_t i = 0; i < segments.size(); ++i) {
      partials[i] = is_whole(segments[i]) ? SoftmaxState{} : empty_state(segments[i], scratch);
    }
    executor.run(schedule.shares(), [&](std::size_t share) {
      for (auto i = schedule.share_starts[share]; i < schedule.share_starts[share + 1]; ++i) {
        const Segment& segment = segments[i];
        Scratch own;
        const SoftmaxState state = is_whole(segment) ? empty_state(segment, own) : partials[i];
        accumulate(segment, state);
        if (is_whole(segment)) finish(plan_[segment.block], state);
      }
    });
    for (std::size_t i = 0; i < segments.size(); ++i) {
      if (segments[i].begin == 0) continue;
      partials[i].merge(partials[i - 1]);
      if (is_last(segments[i])) finish(plan_[segments[i].block], partials[i]);
    }
  }

 private:
  SoftmaxState empty_state(const Segment& segment, Scratch& scratch) const {
    const RowBlock& block = plan_[segment.block];
    const int width = round_up(static_cast<int>(output_.out.shape[2]), kGroupCodes);
    return SoftmaxState::empty(scratch, block.heads * block.rows, width);
  }

  void accumulate(const Segment& segment, const SoftmaxState& state) const {
    const RowBlock& block = plan_[segment.block];
    Scratch scratch;
    const std::span<HeadRows> heads = scratch.span<HeadRows>(block.heads);
    for (int i = 0; i < block.heads; ++i) {
      const int head = block.first_head + i;
      const int row = i * block.rows;
      Queries queries = *block.queries;
      queries.scale *= source_.key_factor(head);
      std::construct_at(&heads[i],
                        HeadRows{{kernels_, queries, head, block.first_row, block.rows, scratch},
                                 {block.rows, state.width, state.reference + row, state.sum + row,
                                  state.out_row(row)}});
    }
    source_.accumulate(block, segment.begin, segment.end, heads);
  }

  void finish(const RowBlock& block, const SoftmaxState& state) const {
    const int group = block.queries->group;
    int at = 0;
    for (int head = block.first_head; head < block.first_head + block.heads; ++head) {
      for (std::int64_t row = block.first_row; row < block.first_row + block.rows; ++row, ++at) {
        const std::int64_t token = block.queries->first_token + row / group;
        const std::int64_t query_head = std::int64_t{head} * group + row % group;
        source_.finish_values(std::span(state.out_row(at), state.width), head, token, query_head);
        // A row that sees a token has no weight only if every logit overflowed to -infinity.
        if (state.sum[at] == 0 && source_.sees_a_token(block, row))
          refuse_overflow(token, query_head);
        output_.write(kernels_, state, at, token, query_head);
      }
    }
  }

  const Kernels& kernels_;
  std::span<const RowBlock> plan_;
  const PageSource& source_;
  const SoftmaxOutput& output_;
};

}  // namespace

void run_attention(const Kernels& kernels, const Executor& executor, std::span<const RowBlock> plan,
                   const PageSource& source, const SoftmaxOutput& output) {
  Driver(kernels, plan, source, output).run(executor);
}

}  // namespace tightkv::detail
