// The last few queries of a lane, kept in its kPolicyMemory, for policies that score with them.
#pragma once

#include <cstdint>
#include <span>

#include "eviction/policy.h"

namespace tightkv::detail {

/// The queries of one lane, as those of a layer with one KV head.
struct RecentQueries {
  Queries queries;
  std::span<const std::int32_t> positions;
};

/// Those of the newest `window` tokens that had any. There may be none.
RecentQueries recent_queries(const LaneFormat& format, const Lane& lane, int window);

/// Keeps those, in the cache's dtype, and those of `spare` tokens before them.
void remember_queries(const LayerRef& ref, const Queries& queries, int window, int spare);

/// Keeps the queries of the newest `window` tokens. A short call may be a draft, so the window from
/// before it stays too, and rolling it back leaves no trace.
class RecentQueryScorer : public Scorer {
 public:
  explicit RecentQueryScorer(int window) : window_(window) {}

  void observe(const LayerRef& ref, const Queries& queries) const override;
  void truncate(const LayerRef& ref) const override;

  /// The queries of removed tokens still count, from where the gap was.
  void close_gap(const LayerRef& ref, const PositionRange& gap) const override;

  [[nodiscard]] bool valid_memory(const LayerConfig& config, const Lane& lane) const override;

 protected:
  [[nodiscard]] int window() const { return window_; }

  /// Adds to `scores` the mean causal attention that the queries give each token held. Returns the
  /// position of the oldest of them.
  std::int64_t add_mean_attention(const LayerRef& ref, const Lane& lane,
                                  std::span<float> scores) const;

  [[nodiscard]] bool valid_queries(const LaneFormat& format, const Lane& lane) const;

 private:
  int window_;
};

}  // namespace tightkv::detail
