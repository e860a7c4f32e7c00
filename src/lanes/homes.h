// Finds homes for stray tokens: shared anchors, against which encoding them again costs little.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <vector>

#include "lanes/layer_ref.h"

namespace tightkv::detail {

/// What sealed tokens share, as stored. A side that holds floats has a null anchor.
struct Anchor {
  const std::uint16_t* key = nullptr;
  const std::uint16_t* value = nullptr;
  const std::int8_t* balance = nullptr;
  bool home = false;
};

/// A token whose anchor too few others use. The arrays have its key and its value.
struct Stray {
  Stray(const LaneFormat& format, const PageView& page, int slot, int anchor_index);

  int anchor;
  std::array<double, 2> gains{};
  std::array<double, 2> rests{};  // The squared norm of what the codes hold.
};

/// Owns the homes that it makes.
class HomeFinder {
 public:
  explicit HomeFinder(const LayerRef& ref) : ref_(ref) {}

  /// Changes the anchor of each stray that has a home near enough, be it one of `homes` or new. New
  /// ones are added to `anchors`, and their indices to `homes`.
  void settle(std::span<Stray> strays, std::vector<Anchor>& anchors, std::vector<int>& homes);

 private:
  [[nodiscard]] bool near(std::span<const Stray> strays, std::span<const Anchor> anchors,
                          const Anchor& home) const;
  Anchor mean_of(std::span<const Stray> strays, std::span<const Anchor> anchors);

  const LayerRef& ref_;
  std::vector<std::vector<std::uint16_t>> made_;
};

}  // namespace tightkv::detail
