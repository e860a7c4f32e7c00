#include "attention/driver.h"

#include <atomic>
#include <memory>

namespace tightkv::detail {
namespace {

/// A block's softmax has the rows of its first head, then those of the next.
class Driver {
 public:
  Driver(const Kernels& kernels, std::span<const RowBlock> plan, const PageSource& source,
         const SoftmaxOutput& output)
      : kernels_(kernels), plan_(plan), source_(source), output_(output) {}

  void run(const Executor& executor, SideTasks* side_tasks) const {
    Scratch scratch;
    const std::span<Workload> work = scratch.span<Workload>(plan_.size());
    for (std::size_t i = 0; i < work.size(); ++i) work[i] = source_.workload(plan_[i]);
    const Schedule schedule = make_schedule(work, executor.threads(), scratch);
    const std::span<const Segment> segments = schedule.segments;
    auto* partials = scratch.take<Partial>(segments.size());
    for (std::size_t i = 0; i < segments.size(); ++i) {
      if (segments[i].parts > 1) new (partials + i) Partial{room_for(segments[i], scratch)};
    }

    const std::size_t aside = side_tasks != nullptr ? side_tasks->count() : 0;
    const bool worth_threads = schedule.shares() > 1 || (aside != 0 && side_tasks->worth_threads());
    executor.run_if(worth_threads, aside + schedule.shares(), [&](std::size_t task) {
      if (task < aside) return side_tasks->run(task);
      const std::size_t* starts = &schedule.share_starts[task - aside];
      for (std::size_t i = starts[0]; i < starts[1]; ++i) {
        const Segment& segment = segments[i];
        Scratch own;
        const SoftmaxState state = segment.parts == 1 ? room_for(segment, own) : partials[i].state;
        state.clear();
        accumulate(segment, state);
        Partial* siblings = partials + i - segment.part;
        if (!merge_if_last(siblings, segment)) continue;
        finish(plan_[segment.block], segment.parts == 1 ? state : siblings->state);
      }
    });
  }

 private:
  /// The softmax of one segment of a block that is split.
  struct Partial {
    SoftmaxState state;
    std::atomic<bool> one_is_done{false};  // Of the two runs of segments that meet just before it.
  };

  /// Neighbours merge in pairs, then those pairs, and so on, each time on the thread that comes
  /// second. The order of the sums is fixed all the same. Returns whether the first now has it all.
  static bool merge_if_last(Partial* siblings, const Segment& segment) {
    for (std::size_t run = 1; run < segment.parts; run *= 2) {
      const std::size_t left = segment.part / (2 * run) * (2 * run);
      if (left + run >= segment.parts) continue;
      Partial& right = siblings[left + run];
      if (!right.one_is_done.exchange(true)) return false;
      siblings[left].state.merge(right.state);
    }
    return true;
  }

  SoftmaxState room_for(const Segment& segment, Scratch& scratch) const {
    const RowBlock& block = plan_[segment.block];
    const int width = round_up(static_cast<int>(output_.out.shape[2]), kGroupCodes);
    return SoftmaxState::uncleared(scratch, block.heads * block.rows, width);
  }

  void accumulate(const Segment& segment, const SoftmaxState& state) const {
    const RowBlock& block = plan_[segment.block];
    Scratch scratch;
    const std::span<HeadRows> heads = scratch.span<HeadRows>(block.heads);
    for (int i = 0; i < block.heads; ++i) {
      const int head = block.first_head + i;
      const int row = i * block.rows;
      Queries queries = *block.queries;
      queries.scale *= source_.key_factor(block, head);
      std::construct_at(&heads[i],
                        HeadRows{{kernels_, queries, head, block.first_row, block.rows, scratch},
                                 {block.rows, state.width, state.reference + row, state.sum + row,
                                  state.out_row(row)}});
      if (output_.out.dtype != DType::kBFloat16) heads[i].queries.bfloat16_unit = 0;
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
        source_.finish_values(std::span(state.out_row(at), state.width), block, head, token,
                              query_head);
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
                   const PageSource& source, const SoftmaxOutput& output, SideTasks* side_tasks) {
  Driver(kernels, plan, source, output).run(executor, side_tasks);
}

}  // namespace tightkv::detail
