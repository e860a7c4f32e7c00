#pragma once

#include <span>

#include "common/executor.h"
#include "kernels/softmax_state.h"
#include "lanes/schedule.h"

namespace tightkv::detail {

/// Divides jobs among threads, and merges the softmax states of those that are split. It calls
/// `empty(job, scratch)` for a new state, `accumulate(segment, state, scratch)` for every segment,
/// and `finish(job, state)` for every job.
template <class Empty, class Accumulate, class Finish>
void run_split_softmax(const Executor& executor, std::span<const Job> jobs, const Empty& empty,
                       const Accumulate& accumulate, const Finish& finish) {
  Scratch scratch;
  const Schedule schedule = make_schedule(jobs, executor.threads(), scratch);
  const std::span<const Segment> segments = schedule.segments;
  const auto is_whole = [&](const Segment& segment) {
    return segment.end - segment.begin == jobs[segment.job].pages;
  };
  const std::span<SoftmaxState> partials = scratch.span<SoftmaxState>(segments.size());
  for (std::size_t i = 0; i < segments.size(); ++i) {
    partials[i] = is_whole(segments[i]) ? SoftmaxState{} : empty(segments[i].job, scratch);
  }
  executor.run(schedule.shares(), [&](std::size_t share) {
    for (auto i = schedule.share_starts[share]; i < schedule.share_starts[share + 1]; ++i) {
      Scratch own;
      const SoftmaxState state = is_whole(segments[i]) ? empty(segments[i].job, own) : partials[i];
      accumulate(segments[i], state, own);
      if (is_whole(segments[i])) finish(segments[i].job, state);
    }
  });
  for (std::size_t i = 0; i < segments.size(); ++i) {
    if (segments[i].begin == 0) continue;
    partials[i].merge(partials[i - 1]);
    if (segments[i].end == jobs[segments[i].job].pages) finish(segments[i].job, partials[i]);
  }
}

}  // namespace tightkv::detail
