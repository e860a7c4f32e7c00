// Balanced channels. A model computes the same whether a channel's scale sits in its keys or in its
// queries, but the rotation smears a large key channel's error over all the others. So each channel
// is scaled until its keys vary as much as its queries do.
//
// Every page carries its own balance, so any pages may meet in a lane. Attention prepares its
// queries once for each run of equal ones, so a lane keeps its balance until another is much
// better.
#pragma once

#include <cstdint>

#include "lanes/layer_ref.h"

namespace tightkv::detail {

/// What a lane's next sealed page gets: [key width], or null for none.
const std::int8_t* balance_of(const LayerConfig& config, const Lane& lane);

/// A working copy of a lane's kBalance. The layer's keys must be quantized.
class Balancer {
 public:
  Balancer(const LayerRef& ref, const Lane& lane, Scratch& scratch);

  /// `rows`, [count][key width], are the queries of `tokens` tokens, as they meet new keys.
  void add_queries(const float* rows, int count, int tokens);

  /// Takes in a page that is about to be sealed. Returns whether that changed the balance.
  bool add_keys(const Page& open);

  [[nodiscard]] const std::int8_t* balance() const;

  /// A new balance also ends the lane's query moments, which were taken under the old one.
  void store(Lane& lane) const;

 private:
  void measure(const Page& open, float* spreads) const;
  bool reconsider();

  const LayerRef& ref_;
  std::byte* state_;
  bool changed_ = false;
};

std::size_t balance_bytes(const LayerConfig& config);

/// Whether a loaded lane's kBalance, if it has one, is safe to use.
bool valid_balance(const LayerConfig& config, const Lane& lane);

}  // namespace tightkv::detail
