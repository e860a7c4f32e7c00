#include "lanes/upkeep.h"

#include <memory>

#include "lanes/rounding.h"
#include "lanes/seal.h"

namespace tightkv::detail {
namespace {

constexpr std::int64_t kMostTokens = 16;
constexpr int kMostStepsLate = kPageTokens / 2;  // About.

}  // namespace

Upkeep::Upkeep(std::size_t lanes, Scratch& scratch)
    : tasks_(reinterpret_cast<Task*>(scratch.take<std::byte>(lanes * sizeof(Task)))) {}

Upkeep::~Upkeep() { std::destroy_n(tasks_, count_); }

bool Upkeep::take_on(Transaction& transaction, const LayerRef& ref, const Queries& queries) {
  if (!ref.config.format.seals() || queries.tokens() > kMostTokens) return false;
  const auto is_light = [&](const Lane& lane) {
    return seals_alone(ref.config, lane, pages_due(ref, lane));
  };
  if (!std::all_of(ref.layer.lanes.begin(), ref.layer.lanes.end(), is_light)) return false;

  std::int64_t turns = queries.tokens() * ceil_div(ref.config.heads, kMostStepsLate);
  // A step that starts new pages has enough to do.
  if (queries.tokens() == 1 && ref.config.heads > 1 && ref.layer.lanes[0].pages.back().count == 1)
    turns = 0;
  for (int head = 0; head < ref.config.heads; ++head) {
    Lane& lane = ref.layer.lanes[head];
    const PageRange due = pages_due(ref, lane);
    const bool seals = due.size() != 0 && turns-- > 0;
    if (!seals && !samples_queries(ref, queries, head)) continue;
    if (seals) prepare_to_seal(transaction, lane, due);
    std::construct_at(tasks_ + count_++,
                      Task{ref, &queries, head, seals ? &lane.pages[due.begin] : nullptr, {}});
    seals_ += seals ? 1 : 0;
  }
  return true;
}

void Upkeep::run(std::size_t index) {
  Task& task = tasks_[index];
  observe_for_rounding(task.ref, *task.queries, task.head);
  if (task.due == nullptr) return;
  task.sealed = seal_aside(task.ref, task.ref.layer.lanes[task.head], *task.due);
}

void Upkeep::install() {
  for (Task& task : std::span(tasks_, count_)) {
    if (task.sealed) task.sealed->replace(*task.due, task.ref.runtime.pool);
  }
}

}  // namespace tightkv::detail
