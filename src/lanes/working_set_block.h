// What a lane remembers of its full passes. docs/architecture.md gives the rule in words.
#pragma once

#include <algorithm>
#include <array>

#include "lanes/working_set.h"

namespace tightkv::detail {

inline constexpr std::int64_t kMostNoted =
    32;  // Of a call's tokens, so many of the last have a say.
inline constexpr std::int64_t kFewestNoted = 8;  // Until so many have had one, everything is read.
inline constexpr std::int64_t kNewestTokens = 128;  // These are always read.

/// A page's score is the logarithm, to base 2, of its highest share of a query's weight.
inline constexpr float kNoScore = -1e30F;

/// How many of a lane's pages compete with each score, in steps from the highest.
struct Bids {
  static constexpr int kSteps = 64;

  /// A lane's mean page is at step 40, and each step is a quarter of a doubling.
  static int step_of(float score, float log_pages) {
    return static_cast<int>(std::clamp(40 - 4 * (score + log_pages), 0.0F, kSteps - 1.0F));
  }

  void add(const Bids& other, float sign) {
    for (int step = 0; step < kSteps; ++step) pages[step] += sign * other.pages[step];
    places += sign * other.places;
  }

  /// How many of our pages win, if `all` include ours.
  [[nodiscard]] float won_among(const Bids& all) const {
    float won = 0;
    float left = all.places;
    for (int step = 0; step < kSteps && left > 0; left -= all.pages[step++]) {
      if (pages[step] != 0) won += pages[step] * std::min(left / all.pages[step], 1.0F);
    }
    return won;
  }

  std::array<float, kSteps> pages;
  float places;  // That the lane puts up for competition.
};

struct WorkingSetHeader {
  std::int64_t chosen_at;  // The layer's length then.
  std::int64_t noted;      // Tokens that have had a say, up to kFewestNoted.
  std::size_t scored;
  std::size_t chosen;
  std::size_t group;
  Bids bids;
};

/// A view of a lane's kWorkingSet, which is replaced whole and never changed.
struct WorkingSet {
  explicit WorkingSet(std::byte* block)
      : header(*reinterpret_cast<WorkingSetHeader*>(block)),
        scores(reinterpret_cast<float*>(&header + 1), header.scored),
        chosen(reinterpret_cast<ChosenPage*>(scores.data() + scores.size()), header.chosen),
        peaks(reinterpret_cast<float*>(chosen.data() + chosen.size()), header.group),
        queries(peaks.data() + peaks.size()) {}

  static std::size_t bytes(const WorkingSetHeader& header, int width) {
    return sizeof(WorkingSetHeader) + header.chosen * sizeof(ChosenPage) +
           (header.scored + header.group * (1 + width)) * sizeof(float);
  }

  WorkingSetHeader& header;
  std::span<float> scores;  // [pages]
  std::span<ChosenPage> chosen;
  std::span<float> peaks;  // [group]: each query head's highest score for a far page.
  float* queries;          // [group][width], of the last full pass.
};

/// Writes [group][width].
inline void load_last_queries(const LayerRef& ref, const Queries& queries, int head, float* to) {
  const int width = ref.config.format.queries().width;
  for (std::int64_t row = queries.rows() - queries.group; row < queries.rows(); ++row, to += width)
    queries.load(ref.runtime.kernels, head, row, to);
}

}  // namespace tightkv::detail
