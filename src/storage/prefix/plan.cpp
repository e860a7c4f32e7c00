#include "storage/prefix/plan.h"

#include <functional>

#include "lanes/cut.h"

namespace tightkv::detail {
namespace {

/// Whether a lane holds every token that its window has not freed.
bool intact(const LayerConfig& config, const Layer& layer, const Lane& lane) {
  std::int64_t next = 0;
  for (const Page& page : lane.pages) {
    if (next == config.sinks) next = std::max(next, layer.horizon);
    if (page.first != next || page.last - page.first + 1 != page.count) return false;
    next += page.count;
  }
  return next == layer.length && !layer.edited;
}

/// Whether `test(config, layer, lane)` is true of any lane.
template <class Test>
bool any_lane(const SequenceState& sequence, const Test& test) {
  for (std::size_t i = 0; i < sequence.layers.size(); ++i) {
    for (const Lane& lane : sequence.layers[i].lanes) {
      if (test(sequence.cache->layers[i], sequence.layers[i], lane)) return true;
    }
  }
  return false;
}

bool still_holds(const SequenceState& sequence, const Part& part) {
  return part.window == 0 ||
         !any_lane(sequence, [&](const LayerConfig& config, const Layer& layer, const Lane&) {
           const Stretch stretch = stretch_of(part, config);
           return !stretch.empty() && stretch.begin < layer.horizon;
         });
}

bool yet_to_seal(const SequenceState& sequence, const Part& part) {
  return any_lane(sequence, [&](const LayerConfig& config, const Layer&, const Lane& lane) {
    const Stretch stretch = stretch_of(part, config);
    return config.format.seals() && !stretch.empty() && stretch.end > config.sinks &&
           !lane.pages[page_reaching(lane, stretch.end - 1)].sealed();
  });
}

/// Adds the parts of one window for a hit of `length`, and says whether they are enough.
bool take_window(const std::set<Part>& present, std::int64_t length, std::int64_t window,
                 std::vector<Part>& parts) {
  const std::int64_t needed = std::max<std::int64_t>(length - window, 0);
  std::int64_t reached = length;
  while (reached > std::max<std::int64_t>(needed - kRollbackReach, 0)) {
    const Part full = Steps::full(reached, window);
    const std::optional<Part> part = present.contains(full) ? full : Steps::edge(reached, window);
    if (!part || !present.contains(*part)) break;
    parts.push_back(*part);
    reached = part->from;
    if (reached != full.from) break;
  }
  return reached <= needed;
}

}  // namespace

std::vector<Part> parts_on_offer(const Steps& steps, const SequenceState& sequence,
                                 std::int64_t length) {
  std::vector<Part> parts;
  if (any_lane(sequence, std::not_fn(intact))) return parts;
  for (const Layer& layer : sequence.layers) length = std::min(length, layer.length);
  length = steps.last_end(length);
  for (std::int64_t end = steps.first_end; end <= length; end += kPageTokens) {
    for (const std::int64_t window : steps.windows) {
      std::optional<Part> part = Steps::full(end, window);
      if (!still_holds(sequence, *part)) part = Steps::edge(end, window);
      if (!part || !still_holds(sequence, *part)) continue;
      parts.push_back(*part);
      if (end > length - steps.recent && yet_to_seal(sequence, *part)) {
        parts.push_back(part->as(Part::kRecent));
      }
    }
  }
  std::sort(parts.begin(), parts.end());
  return parts;
}

std::vector<Part> parts_to_look_for(const Steps& steps, std::int64_t length) {
  std::vector<Part> parts;
  for (std::int64_t end = steps.first_end; end <= length; end += kPageTokens) {
    for (const std::int64_t window : steps.windows) {
      for (const auto& part : {std::optional(Steps::full(end, window)), Steps::edge(end, window)}) {
        if (part) parts.push_back(*part);
        if (part && steps.recent != 0) parts.push_back(part->as(Part::kRecent));
      }
    }
  }
  return parts;
}

HitPlan longest_hit(const Steps& steps, const std::set<Part>& present, std::int64_t length) {
  HitPlan plan;
  for (std::int64_t end = steps.first_end; end <= length && present.contains(Steps::full(end, 0));
       end += kPageTokens) {
    plan.length = end;
  }
  const auto take = [&](std::int64_t window) {
    return take_window(present, plan.length, window, plan.parts);
  };
  while (!std::all_of(steps.windows.begin() + 1, steps.windows.end(), take)) {
    plan.parts.clear();
    plan.length = steps.last_end(plan.length - 1);
  }
  for (std::int64_t end = steps.first_end; end <= plan.length; end += kPageTokens) {
    plan.parts.push_back(Steps::full(end, 0));
  }
  for (std::size_t i = plan.parts.size(); i-- > 0;) {
    const Part recent = plan.parts[i].as(Part::kRecent);
    if (recent.end > plan.length - steps.recent && present.contains(recent)) {
      plan.parts.push_back(recent);
    }
  }
  std::sort(plan.parts.begin(), plan.parts.end());
  return plan;
}

}  // namespace tightkv::detail
