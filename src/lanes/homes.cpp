#include "lanes/homes.h"

#include <bit>
#include <cmath>

namespace tightkv::detail {
namespace {

// What a new anchor may add to the energy that a token's codes hold, as a multiple of it. At the
// mean, the two encodings together leave 1.9 times the error of one.
constexpr double kMeanGrowth = 1.5;
constexpr double kMostGrowth = 6;

constexpr std::size_t kHomesTried = 4;  // The newest.
constexpr std::ptrdiff_t kFewestAnchorsPerHome = 3;
constexpr double kRmsLevelOfRange = 0.38;  // Of levels that span a token's range, to the largest.

double float_of(std::uint16_t bfloat16) {
  return std::bit_cast<float>(std::uint32_t{bfloat16} << 16);
}

const std::uint16_t* channels_of(const Anchor& anchor, int side) {
  return side == 0 ? anchor.key : anchor.value;
}
const SideFormat& format_of(const LaneFormat& format, int side) {
  return side == 0 ? format.keys : format.values;
}

double product(const std::uint16_t* a, const std::uint16_t* b, int width) {
  double sum = 0;
  for (int i = 0; i < width; ++i) sum += float_of(a[i]) * float_of(b[i]);
  return sum;
}

/// The squared norm of what is left of `gain` * `anchor`, once a multiple of `home` is taken off.
double left_over(const std::uint16_t* anchor, double gain, const std::uint16_t* home, int width) {
  const double energy = product(home, home, width);
  const double best = energy == 0 ? 0 : gain * product(anchor, home, width) / energy;
  const double stored = std::clamp(std::round(best / kGainUnit), -127.0, 127.0) * kGainUnit;
  double sum = 0;
  for (int i = 0; i < width; ++i) {
    const double rest = gain * float_of(anchor[i]) - stored * float_of(home[i]);
    sum += rest * rest;
  }
  return sum;
}

}  // namespace

Stray::Stray(const LaneFormat& format, const PageView& page, int slot, int anchor_index)
    : anchor(anchor_index) {
  for (int side = 0; side < 2; ++side) {
    const SideView& view = side == 0 ? page.keys : page.values;
    if (view.bits == 0) continue;
    const double step = format_of(format, side).gaussian_step;
    const double level = step != 0 ? 1 / step : kRmsLevelOfRange * middle_code(view.bits);
    const double rms = level * float_of(view.scales[slot]);
    gains[side] = static_cast<float>(view.gains[slot]) * kGainUnit;
    rests[side] = rms * rms * view.width;
  }
}

bool HomeFinder::near(std::span<const Stray> strays, std::span<const Anchor> anchors,
                      const Anchor& home) const {
  const LaneFormat& format = ref_.config.format;
  std::array<double, 2> totals{};
  for (const Stray& stray : strays) {
    const Anchor& own = anchors[stray.anchor];
    if (!same_balance(own.balance, home.balance, format.keys.width)) return false;
    for (int side = 0; side < 2; ++side) {
      if (channels_of(own, side) == nullptr) continue;
      const double added = left_over(channels_of(own, side), stray.gains[side],
                                     channels_of(home, side), format_of(format, side).width);
      if (added > kMostGrowth * stray.rests[side]) return false;
      totals[side] += added == 0 ? 0 : added / stray.rests[side];
    }
  }
  return std::max(totals[0], totals[1]) <= kMeanGrowth * static_cast<double>(strays.size());
}

Anchor HomeFinder::mean_of(std::span<const Stray> strays, std::span<const Anchor> anchors) {
  const auto mean = [&](int side) -> const std::uint16_t* {
    const SideFormat& format = format_of(ref_.config.format, side);
    if (format.bits == 0) return nullptr;
    std::vector<float> sum(format.width);
    const double share = 1 / static_cast<double>(strays.size());
    for (const Stray& stray : strays) {
      const std::uint16_t* row = channels_of(anchors[stray.anchor], side);
      for (int i = 0; i < format.width; ++i) sum[i] += static_cast<float>(share * float_of(row[i]));
    }
    std::uint16_t* stored = made_.emplace_back(format.width).data();
    ref_.runtime.kernels.store_row(sum.data(), format.width, reinterpret_cast<std::byte*>(stored),
                                   DType::kBFloat16, 1);
    return stored;
  };
  return {mean(0), mean(1), anchors[strays.front().anchor].balance, true};
}

/// Anchors drift with position, so a run that no one home suits is cut in two.
void HomeFinder::settle(std::span<Stray> strays, std::vector<Anchor>& anchors,
                        std::vector<int>& homes) {
  const auto move_to = [&](int home) {
    for (Stray& stray : strays) stray.anchor = home;
  };
  for (const int home : std::span(homes).last(std::min(homes.size(), kHomesTried))) {
    if (near(strays, anchors, anchors[home])) return move_to(home);
  }
  std::vector<std::size_t> starts;  // Of each anchor's strays.
  for (std::size_t i = 0; i < strays.size(); ++i) {
    if (i == 0 || strays[i].anchor != strays[i - 1].anchor) starts.push_back(i);
  }
  if (std::ssize(starts) >= kFewestAnchorsPerHome) {
    const Anchor mean = mean_of(strays, anchors);
    if (near(strays, anchors, mean)) {
      homes.push_back(static_cast<int>(anchors.size()));
      anchors.push_back(mean);
      return move_to(homes.back());
    }
  }
  if (starts.size() < 2) return;
  settle(strays.first(starts[starts.size() / 2]), anchors, homes);
  settle(strays.subspan(starts[starts.size() / 2]), anchors, homes);
}

}  // namespace tightkv::detail
