#include "lanes/working_set.h"

#include <cmath>
#include <numeric>

#include "lanes/working_set_block.h"

namespace tightkv::detail {
namespace {

constexpr std::int64_t kInterval = 32;  // The most tokens from one full pass to the next.
constexpr float kPointing = 0.1F;  // A query head with this share on one far page is seeking facts.
constexpr float kLeastCosine = 0.8F;  // If its query turns farther, it may be seeking another.

bool seeks_another_fact(const LayerRef& ref, const Queries& queries, int head,
                        const WorkingSet& set) {
  const auto is_seeking = [](float peak) { return peak >= std::log2(kPointing); };
  if (std::none_of(set.peaks.begin(), set.peaks.end(), is_seeking)) return false;
  const std::size_t width = ref.config.format.queries().width;
  const auto dot = [&](const float* a, const float* b) {
    return std::transform_reduce(a, a + width, b, 0.0F);
  };
  Scratch scratch;
  auto* const rows = scratch.take<float>(set.peaks.size() * width);
  load_last_queries(ref, queries, head, rows);
  for (std::size_t row = 0; row < set.peaks.size(); ++row) {
    if (!is_seeking(set.peaks[row])) continue;
    const float* now = rows + row * width;
    const float* then = set.queries + row * width;
    if (dot(now, then) < kLeastCosine * std::sqrt(dot(now, now)) * std::sqrt(dot(then, then)))
      return true;
  }
  return false;
}

/// Empty for a full pass.
std::span<const Page> pages_to_read(const LayerRef& ref, const Queries& queries, int head,
                                    Scratch& scratch) {
  const Lane& lane = ref.layer.lanes[head];
  if (queries.tokens() != 1 || lane.attachments[kWorkingSet] == nullptr) return {};
  const WorkingSet set(lane.attachments[kWorkingSet]);
  if (set.header.noted < kFewestNoted || ref.layer.length - set.header.chosen_at >= kInterval ||
      std::ssize(set.peaks) != queries.group || seeks_another_fact(ref, queries, head, set)) {
    return {};
  }
  const std::span<const Page> newest =
      std::span(lane.pages).subspan(page_reaching(lane, set.header.chosen_at - kNewestTokens));
  Page* const pages = scratch.take<Page>(set.chosen.size() + newest.size());
  Page* next = pages;
  for (const auto [index, first] : set.chosen) {
    if (index >= lane.pages.size() - newest.size()) break;
    if (lane.pages[index].first != first) return {};
    *next++ = lane.pages[index];
  }
  return {pages, std::copy(newest.begin(), newest.end(), next)};
}

}  // namespace

void plan_passes(const LayerRef& ref, const Queries& queries, std::span<LanePass> passes,
                 Scratch& scratch) {
  if (ref.config.working_set == 0) return;
  const Sight sight = queries.sight(queries.rows() - 1);
  if (sight.oldest != 0 || sight.newest != ref.layer.length - 1) return;
  for (int head = 0; head < ref.config.heads; ++head) {
    const Lane& lane = ref.layer.lanes[head];
    if (!is_long(lane)) continue;
    passes[head].pages = pages_to_read(ref, queries, head, scratch);
    if (!passes[head].pages.empty()) continue;
    const std::int64_t rows = std::min(queries.tokens(), kMostNoted) * queries.group;
    const std::span<float> weights = scratch.span<float>(rows * lane.pages.size());
    std::fill(weights.begin(), weights.end(), kNoScore);
    passes[head].weights = {weights.data(), rows, queries.rows() - rows};
  }
}

std::span<const ChosenPage> chosen_pages(const Lane& lane) {
  std::byte* const set = lane.attachments[kWorkingSet];
  return set != nullptr ? WorkingSet(set).chosen : std::span<ChosenPage>{};
}

void truncate_working_set(const LayerRef& ref, Lane& lane) {
  std::byte* const set = lane.attachments[kWorkingSet];
  if (set != nullptr && WorkingSet(set).header.chosen_at > ref.layer.length)
    lane.attach(ref.runtime.pool, kWorkingSet, nullptr);
}

}  // namespace tightkv::detail
