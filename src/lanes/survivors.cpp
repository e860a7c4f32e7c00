#include "lanes/survivors.h"

#include <array>

#include "lanes/rounding.h"
#include "lanes/seal.h"

namespace tightkv::detail {
namespace {

// So few stray anchors cost a lane too little to be worth any accuracy.
constexpr std::ptrdiff_t kStrayAnchorsTolerated = 8;

const std::uint16_t* anchor_in(const SideView& side, std::ptrdiff_t index) {
  return side.bits != 0 ? side.anchors + index * side.width : nullptr;
}

bool same_anchor(const std::uint16_t* a, const std::uint16_t* b, int width) {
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

/// A kHomeAnchor block holds the keys' anchor, then the values', in bfloat16.
AnchorPair home_of(const LaneFormat& format, const Lane& lane) {
  const auto* home = lane.attachment<std::uint16_t>(kHomeAnchor);
  if (home == nullptr) return {};
  return {format.keys.bits != 0 ? home : nullptr,
          format.values.bits != 0 ? home + format.keys.width : nullptr};
}

}  // namespace

bool valid_home_anchor(const LaneFormat& format, const Lane& lane) {
  if (std::byte* home = lane.attachments[kHomeAnchor]) {
    return Pool::size_of(home) == sizeof(std::uint16_t) * (format.keys.width + format.values.width);
  }
  return std::none_of(lane.pages.begin(), lane.pages.end(),
                      [](const Page& page) { return page.has_home; });
}

void store_anchors(const PageView& page, int index, const AnchorPair& anchors) {
  const auto store = [&](const SideView& side, const std::uint16_t* anchor) {
    if (side.bits == 0) return;
    std::copy_n(anchor, side.width, side.anchors + std::ptrdiff_t{index} * side.width);
  };
  store(page.keys, anchors.key);
  store(page.values, anchors.value);
}

Survivors::Survivors(const LayerRef& ref, Lane& lane, std::span<const std::uint8_t> keep)
    : anchors{home_of(ref.config.format, lane)}, ref_(ref) {
  const std::uint8_t* flags = keep.data();
  for (const Page& page : lane.pages) {
    add_page(PageView(ref.config.format, page), flags);
    flags += page.count;
  }
  const std::vector<Token*> strays = stragglers();
  if (strays.empty()) return;
  if (lane.attachments[kHomeAnchor] == nullptr) make_home(lane);
  Scratch scratch;
  const float* feedback = key_feedback(ref, lane, scratch.take<float>(feedback_size(ref.config)));
  for (std::size_t first = 0; first < strays.size(); first += kPageTokens) {
    const std::size_t count = std::min<std::size_t>(kPageTokens, strays.size() - first);
    rehome(std::span(strays).subspan(first, count), feedback);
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

int Survivors::anchor_index(const PageView& page, int local) {
  if (page.has_home && local == 0) return kHome;
  const AnchorPair pair{anchor_in(page.keys, local), anchor_in(page.values, local)};
  // Tokens of one anchor may straddle two packed pages, each of which then has a copy.
  const bool repeats = anchors.size() > 1 &&
                       same_anchor(pair.key, anchors.back().key, page.keys.width) &&
                       same_anchor(pair.value, anchors.back().value, page.values.width);
  if (!repeats) anchors.push_back(pair);
  return static_cast<int>(anchors.size()) - 1;
}

std::vector<Survivors::Token*> Survivors::stragglers() {
  std::vector<int> users(anchors.size());
  for (const Token& token : tokens) users[token.anchor] += token.anchor != kHome ? 1 : 0;
  const int fewest = fewest_tokens_per_anchor(ref_.config.format);
  const auto stray = [&](int count) { return count != 0 && count < fewest; };
  std::vector<Token*> found;
  if (std::count_if(users.begin(), users.end(), stray) <= kStrayAnchorsTolerated) return found;
  for (Token& token : tokens) {
    if (stray(users[token.anchor])) found.push_back(&token);
  }
  return found;
}

/// The home anchor is the mean of the lane's other anchors.
void Survivors::make_home(Lane& lane) {
  const LaneFormat& format = ref_.config.format;
  const Kernels& kernels = ref_.runtime.kernels;
  const int width = format.keys.width + format.values.width;
  Scratch scratch;
  auto* mean = scratch.zeros<float>(width);
  auto* row = scratch.take<float>(width);
  const float share = 1 / static_cast<float>(anchors.size() - 1);
  const auto add = [&](const std::uint16_t* anchor, int channels, float* sum) {
    if (anchor == nullptr) return;
    kernels.load_row(reinterpret_cast<const std::byte*>(anchor), DType::kBFloat16, 1, channels,
                     row);
    for (int i = 0; i < channels; ++i) sum[i] += share * row[i];
  };
  for (const AnchorPair& pair : std::span(anchors).subspan(1)) {
    add(pair.key, format.keys.width, mean);
    add(pair.value, format.values.width, mean + format.keys.width);
  }
  Pool::NewBlock home = ref_.runtime.pool.allocate(sizeof(std::uint16_t) * width);
  kernels.store_row(mean, width, home.get(), DType::kBFloat16, 1);
  lane.attach(ref_.runtime.pool, kHomeAnchor, std::move(home));
  anchors[kHome] = home_of(format, lane);
}

void Survivors::rehome(std::span<Token* const> batch, const float* key_feedback) {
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
  NewPage sealed(ref_.runtime.pool, format, shape, false);
  const PageView view(format, sealed.page);
  store_anchors(view, 0, anchors[kHome]);
  encode_page(kernels, format, open, view, key_feedback, true);
  for (int slot = 0; slot < open.count; ++slot) {
    Token& token = *batch[slot];
    token = {static_cast<std::int32_t>(pages.size()), slot, token.position, token.turn, kHome};
  }
  pages.push_back(view);
  rehomed_blocks_.push_back(std::move(sealed.block));
}

}  // namespace tightkv::detail
