// A lane learns from its queries how to balance and round its next keys. A chat that lost this with
// every restore would have a KL 1.4 times as high. So at 4 bits and below it travels too, in
// chunks, which the newest sealed pages add to their records. Several carry each, in case one is
// not saved.
#pragma once

#include <cstdint>
#include <mutex>
#include <optional>
#include <span>
#include <vector>

#include "rows/record.h"

namespace tightkv::detail {

/// A checksum, the lane's kBalance and its kQueryMoments, cut into chunks of so many words.
struct StatisticsLayout {
  StatisticsLayout(const LayerConfig& config, int set_aside);

  [[nodiscard]] std::size_t words() const { return chunks * chunk_words; }

  std::size_t chunk_words = 0;
  std::size_t chunks = 0;  // 0 if the layer's statistics do not travel.
};

/// The chunk that one side of a sealed block carries, if any. Its words are in `room`, which has
/// those of the whole layout.
std::optional<Chunk> chunk_for(const LayerConfig& config, const StatisticsLayout& layout,
                               const Lane& lane, const Page& block, Side side, std::uint16_t* room);

/// The chunks of one layer that have arrived so far.
class ArrivingStatistics {
 public:
  ArrivingStatistics(const LayerConfig& config, int set_aside, std::size_t tokens);

  /// Any thread may call it.
  void add(int head, const std::optional<Chunk>& chunk);

  /// Gives each lane its statistics, if they are whole.
  void attach(const LayerRef& ref);

 private:
  StatisticsLayout layout_;
  std::mutex mutex_;
  std::vector<std::uint16_t> words_;  // [heads][layout's words]
};

}  // namespace tightkv::detail
