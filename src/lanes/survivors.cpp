#include "lanes/survivors.h"

#include <array>

#include "lanes/balance.h"
#include "lanes/rounding.h"
#include "lanes/seal.h"

namespace tightkv::detail {
namespace {

// So few stray anchors cost a lane too little to be worth any accuracy.
constexpr std::ptrdiff_t kStrayAnchorsTolerated = 8;

bool same_row(const std::uint16_t* a, const std::uint16_t* b, int width) {
  return a == nullptr || std::equal(a, a + width, b);
}

/// An anchor pays for itself if it adds at most two thirds to the bytes of its tokens.
int fewest_tokens_per_anchor(const LaneFormat& format) {
  int anchor_bits = 0;
  int token_bits = 0;
  for (const SideFormat& side : {format.keys, format.values}) {
    anchor_bits += side.bits != 0 ? 16 * side.width : 0;
    token_bits += (side.bits != 0 ? side.bits : 8 * size_of(format.dtype)) * side.width;
  }
  return ceil_div(3 * anchor_bits, 2 * token_bits);
}

}  // namespace

Anchor anchor_in(const PageView& page, int index) {
  const auto row = [&](const SideView& side) -> const std::uint16_t* {
    return side.bits != 0 ? side.anchors + std::ptrdiff_t{index} * side.width : nullptr;
  };
  return {row(page.keys), row(page.values), page.keys.balance, index < page.homes};
}

bool same_anchor(const LaneFormat& format, const Anchor& a, const Anchor& b) {
  return same_row(a.key, b.key, format.keys.width) &&
         same_row(a.value, b.value, format.values.width) &&
         same_balance(a.balance, b.balance, format.keys.width);
}

void store_anchor(const PageView& page, int index, const Anchor& anchor) {
  const auto store = [&](const SideView& side, const std::uint16_t* row) {
    if (side.bits == 0) return;
    std::copy_n(row, side.width, side.anchors + std::ptrdiff_t{index} * side.width);
  };
  store(page.keys, anchor.key);
  store(page.values, anchor.value);
  if (page.balanced) store_balance(page, anchor.balance);
}

Survivors::Survivors(const LayerRef& ref, const Lane& lane, std::span<const std::uint8_t> keep)
    : ref_(ref), finder_(ref) {
  const std::uint8_t* flags = keep.data();
  for (const Page& page : lane.pages) {
    add_page(PageView(ref.config.format, page), flags);
    flags += page.count;
  }
  const std::vector<Token*> moving = strays();
  if (moving.empty()) return;
  std::vector<Stray> described;
  described.reserve(moving.size());
  for (const Token* token : moving) {
    described.emplace_back(ref.config.format, pages[token->page], token->slot, token->anchor);
  }
  finder_.settle(described, anchors, homes_);

  Scratch scratch;
  const float* feedback = key_feedback(ref, lane, scratch.take<float>(feedback_size(ref.config)));
  for (std::size_t first = 0, end = 0; first < moving.size(); first = end) {
    const int home = described[first].anchor;
    while (end < std::min(moving.size(), first + kPageTokens) && described[end].anchor == home)
      ++end;
    if (!anchors[home].home) continue;
    const bool guided = same_balance(anchors[home].balance, balance_of(ref.config, lane),
                                     ref.config.format.keys.width);
    rehome(std::span(moving).subspan(first, end - first), home, guided ? feedback : nullptr);
  }
}

void Survivors::add_page(const PageView& page, const std::uint8_t* keep) {
  std::array<int, kMaxAnchors> indices{};
  for (int local = 0; local < page.anchors; ++local) indices[local] = anchor_index(page, local);
  const auto index = static_cast<std::int32_t>(pages.size());
  pages.push_back(page);
  for (int slot = page.start; slot < page.stop(); ++slot) {
    if (keep[slot - page.start] == 0) continue;
    tokens.push_back({index, slot, page.position(slot), page.turn, indices[page.anchor_of(slot)]});
  }
}

/// Tokens of one anchor may be in several packed pages, each of which then has a copy.
int Survivors::anchor_index(const PageView& page, int local) {
  const Anchor anchor = anchor_in(page, local);
  const auto is_copy_of = [&](int index) {
    return index >= 0 && same_anchor(ref_.config.format, anchor, anchors[index]);
  };
  if (anchor.home) {
    const std::span latest =
        std::span(homes_).last(std::min<std::size_t>(homes_.size(), kMaxAnchors));
    const auto known = std::find_if(latest.begin(), latest.end(), is_copy_of);
    if (known != latest.end()) return *known;
  } else if (is_copy_of(last_own_)) {
    return last_own_;
  }
  const auto index = static_cast<int>(anchors.size());
  anchors.push_back(anchor);
  if (anchor.home) homes_.push_back(index);
  if (!anchor.home) last_own_ = index;
  return index;
}

std::vector<Survivors::Token*> Survivors::strays() {
  const auto may_move = [&](const Token& token) {
    return pages[token.page].sealed() && !anchors[token.anchor].home;
  };
  std::vector<int> users(anchors.size());
  for (const Token& token : tokens) {
    if (may_move(token)) ++users[token.anchor];
  }
  const int fewest = fewest_tokens_per_anchor(ref_.config.format);
  const auto stray = [&](int count) { return count != 0 && count < fewest; };
  std::vector<Token*> found;
  if (std::count_if(users.begin(), users.end(), stray) <= kStrayAnchorsTolerated) return found;
  for (Token& token : tokens) {
    if (may_move(token) && stray(users[token.anchor])) found.push_back(&token);
  }
  return found;
}

void Survivors::rehome(std::span<Token* const> batch, int home, const float* key_feedback) {
  const LaneFormat& format = ref_.config.format;
  const Kernels& kernels = ref_.runtime.kernels;
  Page shape{.count = static_cast<std::uint8_t>(batch.size())};
  LaneFormat floats = format;
  floats.dtype = DType::kFloat32;
  Scratch scratch;
  shape.data = scratch.zeros<std::byte>(PageLayout(floats, shape).bytes);
  const PageView open(floats, shape);
  for (const Side side : {Side::kKeys, Side::kValues}) {
    const int width = side_of(open, side).width;
    const int dim = side == Side::kKeys ? format.keys.dim : format.values.dim;
    auto* rows = scratch.take<float>(std::size_t{kPageTokens} * width);
    for (int slot = 0; slot < open.count; ++slot) {
      const Token& token = *batch[slot];
      if (slot == 0 || token.page != batch[slot - 1]->page) {
        kernels.decode(pages[token.page], side, rows);
      }
      const float* row = rows + std::ptrdiff_t{token.slot} * width;
      kernels.store_tokens(Tensor::contiguous(row, DType::kFloat32, 1, 1, dim), 0, side, open,
                           slot);
    }
  }

  shape.anchors = 1;
  shape.balanced = anchors[home].balance != nullptr;
  NewPage sealed(ref_.runtime.pool, format, shape, false);
  const PageView view(format, sealed.page);
  store_anchor(view, 0, anchors[home]);
  encode_page(kernels, format, open, view, key_feedback, true);
  for (int slot = 0; slot < open.count; ++slot) {
    Token& token = *batch[slot];
    token = {static_cast<std::int32_t>(pages.size()), slot, token.position, token.turn, home};
  }
  pages.push_back(view);
  rehomed_blocks_.push_back(std::move(sealed.block));
}

}  // namespace tightkv::detail
