#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "lanes/layer_ref.h"

namespace tightkv::detail {

/// The anchors of one sealed token, as stored; null for a side that has none.
struct AnchorPair {
  const std::uint16_t* key = nullptr;
  const std::uint16_t* value = nullptr;
};

/// The tokens that a lane keeps, ready to be packed.
///
/// A sealed token normally moves as it is, and takes its anchor along. Where too few tokens share
/// an anchor to pay for it, they are encoded once more, against the lane's home anchor. That one
/// never goes, so no token is encoded a third time.
class Survivors {
 public:
  static constexpr int kHome = 0;  // Its index in `anchors`.

  struct Token {
    std::int32_t page;  // An index into `pages`.
    std::int32_t slot;
    std::int32_t position;
    std::int32_t turn;    // As in Page.
    std::int32_t anchor;  // An index into `anchors`, if the page is sealed.
  };

  /// `keep` has a flag for each token held. May give the lane a home anchor.
  Survivors(const LayerRef& ref, Lane& lane, std::span<const std::uint8_t> keep);

  std::vector<Token> tokens;
  std::vector<PageView> pages;  // The lane's, then those that hold tokens encoded again.
  std::vector<AnchorPair> anchors;

 private:
  void add_page(const PageView& page, const std::uint8_t* keep);
  int anchor_index(const PageView& page, int local);
  [[nodiscard]] std::vector<Token*> stragglers();
  void make_home(Lane& lane);
  void rehome(std::span<Token* const> batch, const float* key_feedback);

  const LayerRef& ref_;
  std::vector<Pool::NewBlock> rehomed_blocks_;
};

/// Whether a loaded lane has a home anchor if it needs one, and of the right size.
bool valid_home_anchor(const LaneFormat& format, const Lane& lane);

/// Stores `anchors` as number `index` of a sealed page.
void store_anchors(const PageView& page, int index, const AnchorPair& anchors);

}  // namespace tightkv::detail
