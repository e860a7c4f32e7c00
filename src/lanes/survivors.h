#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "lanes/homes.h"
#include "lanes/layer_ref.h"

namespace tightkv::detail {

/// The tokens that a lane keeps, ready to be packed.
///
/// A sealed token normally moves as it is, and takes its anchor along. Where too few tokens share
/// an anchor to pay for it, they are encoded once more, against a home: an anchor near theirs that
/// others share too. A home's tokens always move as they are, so none is encoded a third time.
class Survivors {
 public:
  struct Token {
    std::int32_t page;  // An index into `pages`.
    std::int32_t slot;
    std::int32_t position;
    std::int32_t turn;    // As in Page.
    std::int32_t anchor;  // An index into `anchors`, if the page is sealed.
  };

  /// `keep` has a flag for each token held.
  Survivors(const LayerRef& ref, const Lane& lane, std::span<const std::uint8_t> keep);

  std::vector<Token> tokens;
  std::vector<PageView> pages;  // The lane's, then those that hold tokens encoded again.
  std::vector<Anchor> anchors;

 private:
  void add_page(const PageView& page, const std::uint8_t* keep);
  int anchor_index(const PageView& page, int local);
  [[nodiscard]] std::vector<Token*> strays();
  void rehome(std::span<Token* const> batch, int home, const float* key_feedback);

  const LayerRef& ref_;
  int last_own_ = -1;       // The newest anchor that is no home.
  std::vector<int> homes_;  // Indices into `anchors`.
  HomeFinder finder_;
  std::vector<Pool::NewBlock> rehomed_blocks_;
};

/// Number `index` of a sealed page's anchors. It points into the page.
Anchor anchor_in(const PageView& page, int index);

bool same_anchor(const LaneFormat& format, const Anchor& a, const Anchor& b);

/// Stores `anchor` as number `index` of a sealed page, and its balance.
void store_anchor(const PageView& page, int index, const Anchor& anchor);

}  // namespace tightkv::detail
