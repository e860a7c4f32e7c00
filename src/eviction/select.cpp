#include "eviction/select.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <tuple>

#include "common/errors.h"

namespace tightkv {
namespace detail {
namespace {

constexpr double kLayerFloor = 0.2;  // AdaKV's safeguard: of an even share, what a head is sure of.
constexpr double kPyramidBeta = 20;  // PyramidKV: the mean layer's places over the last one's.
constexpr double kPyramidWindow = 64;  // PyramidKV: the fewest that a layer keeps, or drops.

struct NamedShare {
  std::string_view name;
  Share share;
};

constexpr std::array<NamedShare, 4> kShares{{{"head", Share::kHead},
                                             {"layer", Share::kLayer},
                                             {"model", Share::kModel},
                                             {"pyramid", Share::kPyramid}}};

[[noreturn]] void refuse_unknown(Share share) {
  refuse("unknown share number ", static_cast<int>(share), "; use one of ", names_in(kShares));
}

struct Candidate {
  float score;
  std::int32_t position;
  std::uint32_t lane;
  std::uint32_t index;
};

/// Keeps the best of the other tokens, until the lanes keep `places` in all.
void fill(std::span<ScoredLane> lanes, std::int64_t places) {
  for (const ScoredLane& lane : lanes) places -= std::count(lane.keep.begin(), lane.keep.end(), 1);
  if (places <= 0) return;
  std::vector<Candidate> open;
  for (std::uint32_t index = 0; index < lanes.size(); ++index) {
    const ScoredLane& lane = lanes[index];
    for (std::uint32_t i = 0; i < lane.keep.size(); ++i) {
      if (lane.keep[i] == 0) open.push_back({lane.scores[i], lane.positions[i], index, i});
    }
  }
  const auto end = open.begin() + std::min<std::int64_t>(places, std::ssize(open));
  std::nth_element(open.begin(), end, open.end(), [](const Candidate& a, const Candidate& b) {
    return std::tie(a.score, a.position, b.lane) > std::tie(b.score, b.position, a.lane);
  });
  for (auto winner = open.begin(); winner != end; ++winner)
    lanes[winner->lane].keep[winner->index] = 1;
}

void fill_each(std::span<ScoredLane> lanes, std::int64_t places) {
  for (ScoredLane& lane : lanes) fill({&lane, 1}, std::max<std::int64_t>(places, 1));
}

void share_among(std::span<ScoredLane> lanes, const Quota& quota, double floor) {
  const std::int64_t places = quota.places(lanes);
  fill_each(lanes, static_cast<std::int64_t>(floor * static_cast<double>(places) /
                                             static_cast<double>(lanes.size())));
  fill(lanes, places);
}

/// Places fall linearly from the first layer to the last. Where the paper's slope would leave a
/// layer too few or too many, this flattens it; kvpress gives up the slope there.
void share_as_pyramid(std::span<const std::span<ScoredLane>> layers, std::span<ScoredLane> all,
                      const Quota& quota) {
  double longest = 0;
  double most_fixed = 0;
  for (const ScoredLane& lane : all) {
    longest = std::max(longest, static_cast<double>(lane.keep.size()));
    most_fixed = std::max(most_fixed,
                          static_cast<double>(std::count(lane.keep.begin(), lane.keep.end(), 1)));
  }
  const auto heads = static_cast<double>(all.size());
  const double mean = static_cast<double>(quota.places(all)) / heads;
  const double least = std::max({mean / kPyramidBeta, kPyramidWindow, most_fixed});
  const double reach = std::max(0.0, std::min(mean - least, longest - kPyramidWindow - mean));
  const double last = std::max(static_cast<double>(layers.size()) - 1, 1.0);
  double centre = 0;  // The mean depth of a head, from 0 to 1.
  for (std::size_t i = 0; i < layers.size(); ++i) {
    centre += static_cast<double>(i * layers[i].size()) / (last * heads);
  }
  for (std::size_t i = 0; i < layers.size(); ++i) {
    const double height = (centre - static_cast<double>(i) / last) / std::max(centre, 1 - centre);
    fill_each(layers[i], std::llround(mean + reach * height));
  }
  fill(all, quota.places(all));  // The places that short lanes could not use.
}

std::int64_t held_by(std::span<const ScoredLane> lanes) {
  std::int64_t held = 0;
  for (const ScoredLane& lane : lanes) held += std::ssize(lane.keep) + lane.summaries;
  return held;
}

/// Summaries take at most a quarter of a head's free places, and a new one takes a few tokens.
void reserve_summaries(std::span<ScoredLane> rivals, const Quota& quota) {
  const std::int64_t places = quota.places(rivals);
  const std::int64_t leaving = held_by(rivals) - places;
  for (ScoredLane& lane : rivals) {
    const std::int64_t free =
        places / std::ssize(rivals) - std::count(lane.keep.begin(), lane.keep.end(), 1);
    const std::int64_t wanted = lane.summaries + leaving / std::ssize(rivals) / kTokensPerSummary;
    lane.reserved = leaving <= 0 ? lane.summaries
                                 : static_cast<int>(std::clamp<std::int64_t>(
                                       std::min(free / 4, wanted), 0, quota.summaries));
  }
}

}  // namespace

std::int64_t Quota::places(std::span<const ScoredLane> lanes) const {
  std::int64_t reserved = 0;
  for (const ScoredLane& lane : lanes) reserved += lane.reserved;
  if (per_head) return *per_head * std::ssize(lanes) - reserved;
  const auto held = static_cast<double>(held_by(lanes));
  // 0.07 * 100 is a little over 7 in binary, and must not round up to 8.
  return static_cast<std::int64_t>(std::ceil(fraction * held * (1 - 1e-14))) - reserved;
}

void select_tokens(std::span<const std::span<ScoredLane>> layers, const Quota& quota, Share share) {
  if (layers.empty()) return;
  const std::span<ScoredLane> all(layers.front().data(),
                                  layers.back().data() + layers.back().size());
  const std::size_t rivals = share == Share::kHead ? 1 : all.size();
  for (std::size_t first = 0; first < all.size(); first += rivals) {
    reserve_summaries(all.subspan(first, rivals), quota);
  }
  switch (share) {
    case Share::kHead:
      for (ScoredLane& lane : all) share_among({&lane, 1}, quota, 0);
      return;
    case Share::kLayer:
      for (const std::span<ScoredLane> layer : layers) share_among(layer, quota, kLayerFloor);
      return;
    case Share::kModel:
      return share_among(all, quota, 0);
    case Share::kPyramid:
      return share_as_pyramid(layers, all, quota);
  }
  refuse_unknown(share);
}

std::string_view name_of(Share share) {
  for (const NamedShare& entry : kShares) {
    if (entry.share == share) return entry.name;
  }
  refuse_unknown(share);
}

}  // namespace detail

Share parse_share(std::string_view name) {
  return detail::find_named(detail::kShares, "share", name).share;
}

}  // namespace tightkv
