#include "storage/lane_checks.h"

#include <algorithm>
#include <functional>

#include "lanes/balance.h"
#include "lanes/rounding.h"
#include "lanes/summaries.h"

namespace tightkv::detail {
namespace {

bool within(std::int64_t value, std::int64_t least, std::int64_t most) {
  return value >= least && value <= most;
}

std::string_view fault_in_shape(const LaneFormat& format, const Page& page) {
  if (!within(page.capacity, kCapacityStep, kPageTokens) || page.capacity % kCapacityStep != 0 ||
      (page.sealed() && page.capacity != kPageTokens)) {
    return "a page of an impossible capacity";
  }
  if (!within(page.count, 1, page.capacity - page.start)) return "a page that is empty or overfull";
  if (page.anchors > kMaxAnchors) return "a page with too many anchors";
  if (page.homes > page.anchors || (page.gaps != 0 && page.listed) ||
      (page.balanced && (!page.sealed() || format.keys.bits == 0))) {
    return "a page with impossible flags";
  }
  return {};
}

bool gaps_are_inside(const Page& page) {
  const std::int64_t span = std::int64_t{page.last} - page.first;
  return page.gaps == 0 || (span < kPageTokens && page.gaps % 2 == 0 &&
                            static_cast<int>(std::bit_width(page.gaps)) <= span);
}

std::string_view fault_in_edits(const LayerConfig& config, const Layer& layer, const PageRow& page,
                                const Page* previous) {
  if (!layer.edited && (page.start != 0 || page.turn != 0)) return "an edited page, but no edits";
  if (page.turn != 0 && config.rotary() == nullptr) return "turned keys, but no RoPE";
  if (page.shares && (previous == nullptr || previous->stop() > page.start ||
                      previous->capacity != page.capacity || previous->anchors != page.anchors ||
                      previous->listed != page.listed || previous->homes != page.homes ||
                      previous->balanced != page.balanced)) {
    return "a page that cannot share the bytes of the one before";
  }
  return {};
}

std::string_view fault_in_bytes(const PageView& page) {
  if (page.listed) {
    const std::span positions(page.positions + page.start, page.count);
    if (positions.front() != page.first || positions.back() != page.last ||
        std::adjacent_find(positions.begin(), positions.end(), std::greater_equal<>()) !=
            positions.end()) {
      return "a page whose positions are out of order";
    }
  }
  if (page.anchors > 1 && *std::max_element(page.anchor_ids + page.start,
                                            page.anchor_ids + page.stop()) >= page.anchors) {
    return "a token whose anchor does not exist";
  }
  return {};
}

}  // namespace

std::string_view fault_in(const LayerConfig& config, const LayerHeader& layer) {
  if (!within(layer.length, 0, kMaxLength)) return "an impossible length";
  if (layer.horizon != 0 &&
      !within(layer.horizon, config.sinks + 1, config.oldest_seen(layer.length - 1))) {
    return "freed tokens that its window still sees";
  }
  return {};
}

std::string_view fault_in(const LayerConfig& config, const Layer& layer, const PageRow& page,
                          const Page* previous) {
  if (const std::string_view fault = fault_in_shape(config.format, page); !fault.empty())
    return fault;
  const std::int64_t unlisted_last =
      std::int64_t{page.first} + page.count - 1 + std::popcount(page.gaps);
  if (!gaps_are_inside(page) || page.first <= (previous != nullptr ? previous->last : -1) ||
      !within(page.last, unlisted_last, layer.length - 1) ||
      (!page.listed && page.last != unlisted_last)) {
    return "a page whose positions are out of order";
  }
  if (page.first < config.sinks && page.last >= config.sinks) {
    return "a page that mixes sinks with other tokens";
  }
  const bool follows_open =
      previous != nullptr && !previous->sealed() && previous->first >= config.sinks;
  if (page.sealed() &&
      (!config.format.seals() || (page.first < config.sinks && !layer.edited) || follows_open)) {
    return "a sealed page where there can be none";
  }
  return fault_in_edits(config, layer, page, previous);
}

std::string_view fault_in(const LayerConfig& config, const ActivePolicy& policy,
                          const LayerHeader& layer, const Lane& lane) {
  for (const Page& page : lane.pages) {
    const std::string_view fault = fault_in_bytes(PageView(config.format, page));
    if (!fault.empty()) return fault;
  }
  if (!valid_balance(config, lane)) return "a misshapen balance";
  if (!valid_summaries(config, layer, lane)) return "misshapen summaries";
  if (!valid_moments(config, lane)) return "misshapen query moments";
  if (!policy.valid_state(config, lane)) return "a state that its policy cannot have left";
  return {};
}

}  // namespace tightkv::detail
