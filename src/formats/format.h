// A sealed token is `unrotate(gain * anchor + scale * levels) / kHeadroom`, where a channel's level
// is its code less the middle of the code range. A balanced key is then multiplied by its factors.
#pragma once

#include <array>
#include <string_view>

#include "tightkv/options.h"

namespace tightkv::detail {

struct FormatInfo {
  std::string_view name;
  Format format;
  int bits;             // 0 for tokens that are kept as floats.
  float gaussian_step;  // The best spacing of levels for N(0,1); 0 to span each token's range.
};

/// In the order of `Format`.
inline constexpr auto kFormats = std::to_array<FormatInfo>({
    {"exact", Format::kExact, 0, 0.0F},
    {"int8", Format::kInt8, 8, 0.0F},
    {"int4", Format::kInt4, 4, 0.335F},
    {"int3", Format::kInt3, 3, 0.586F},
    {"int2", Format::kInt2, 2, 0.996F},
});

const FormatInfo& info_of(Format format);

constexpr Format finer(Format a, Format b) { return a < b ? a : b; }

/// Rotation can gather a whole token's norm in one channel. Shrinking first keeps that finite.
inline constexpr float kHeadroom = 0x1p-6F;

/// A gain is a signed byte in these units. 1 is exact, so a constant shared by a page cancels.
inline constexpr float kGainUnit = 0x1p-5F;

constexpr float middle_code(int bits) { return static_cast<float>((1 << bits) - 1) / 2; }

}  // namespace tightkv::detail
