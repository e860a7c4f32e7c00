#include "lanes/balance.h"

#include <cmath>
#include <cstring>

namespace tightkv::detail {
namespace {

constexpr int kTokensRemembered = 128;  // Of those whose queries are sampled.
constexpr int kFewestTokens = 8;        // Fewer say nothing about a channel.
constexpr int kPagesRemembered = 8;
constexpr float kLargestQuery = 1e18F;  // Its square is finite.

// By how much a new balance must divide the logits' squared error. A guess without queries does not
// lightly overrule what may have been found with them.
constexpr float kGainAtFirst = 1.15F;
constexpr float kGainToChange = 1.5F;
constexpr float kGainToChangeBlindly = 4;

constexpr float kQuietest = 0x1p-14F;  // Of a channel, against the loudest.
constexpr float kMostImportance = 16;  // Against the mean, and its inverse the least.
constexpr float kMeanShare = 0.1F;  // What query-aware rounding leaves of the mean query's error.

// Without queries, channels may differ as those of ordinary models do.
constexpr float kUsualLogVariance = 0.5F;
constexpr float kUsualRatio = 3;

/// A kBalance block.
struct BalanceState {
  struct alignas(64) Header {
    std::int32_t tokens;  // At most kTokensRemembered.
    std::int32_t pages;   // At most kPagesRemembered.
    std::int32_t balanced;
  };

  BalanceState(std::byte* block, std::ptrdiff_t width)
      : header(*reinterpret_cast<Header*>(block)),
        query_means(reinterpret_cast<float*>(block + sizeof(Header))),
        query_squares(query_means + width),
        key_spreads(query_squares + width),
        balance(reinterpret_cast<std::int8_t*>(key_spreads + width)) {}

  static std::size_t bytes(std::size_t width) {
    return sizeof(Header) + (3 * sizeof(float) + 1) * width;
  }

  Header& header;
  float* query_means;
  float* query_squares;
  float* key_spreads;  // Standard deviations within a page.
  std::int8_t* balance;
};

/// Turns the sizes of channels into fractions of the largest. RoPE will turn either channel of a
/// pair into the other, so a pair shares one. Returns false if they are all 0, or no numbers.
bool normalize(std::span<float> sizes, const Rope* rope) {
  const float largest = *std::max_element(sizes.begin(), sizes.end());
  if (!std::isnormal(largest)) return false;
  for (float& size : sizes) size = std::max(kQuietest, size / largest);
  const std::size_t pairs = rope != nullptr ? rope->inv_freq.size() : 0;
  for (std::size_t i = 0; i < pairs; ++i) {
    float& x = sizes[rope->interleaved ? 2 * i : i];
    float& y = sizes[rope->interleaved ? 2 * i + 1 : i + pairs];
    x = y = std::sqrt((x * x + y * y) / 2);
  }
  return true;
}

/// A channel's importance is its share in the logits: the size of its keys times its queries'.
void weigh_by_queries(std::span<const float> keys, std::span<float> queries) {
  float mean = 0;
  for (std::size_t i = 0; i < keys.size(); ++i) mean += queries[i] *= keys[i];
  mean /= static_cast<float>(keys.size());
  for (float& importance : queries) {
    importance = std::clamp(importance / mean, 1 / kMostImportance, kMostImportance);
  }
}

/// Large keys usually go with large queries. What is beyond the usual is taken for mere scale.
void guess_importance(std::span<const float> keys, std::span<float> importance) {
  const auto count = static_cast<float>(keys.size());
  float mean = 0;
  float variance = 0;
  for (std::size_t i = 0; i < keys.size(); ++i) mean += (importance[i] = std::log(keys[i])) / count;
  for (float& level : importance) {
    level -= mean;
    variance += level * level / count;
  }
  const float power = 2 * kUsualLogVariance / std::max(variance, kUsualLogVariance);
  const float most = kUsualRatio * kUsualRatio;
  for (float& level : importance) level = std::clamp(std::exp(power * level), 1 / most, most);
}

}  // namespace

const std::int8_t* balance_of(const LayerConfig& config, const Lane& lane) {
  if (std::byte* block = lane.attachments[kBalance]) {
    const BalanceState state(block, config.format.keys.width);
    return state.header.balanced != 0 ? state.balance : nullptr;
  }
  // A lane that was put together from stored pages goes on as they do.
  const auto newest = std::find_if(lane.pages.rbegin(), lane.pages.rend(),
                                   [](const Page& page) { return page.sealed() && !page.filed; });
  return newest != lane.pages.rend() ? PageView(config.format, *newest).keys.balance : nullptr;
}

Balancer::Balancer(const LayerRef& ref, const Lane& lane, Scratch& scratch)
    : ref_(ref),
      state_(scratch.zeros<std::byte>(BalanceState::bytes(ref.config.format.keys.width))) {
  const int width = ref.config.format.keys.width;
  if (const std::byte* block = lane.attachments[kBalance]) {
    std::memcpy(state_, block, BalanceState::bytes(width));
  } else if (const std::int8_t* inherited = balance_of(ref.config, lane)) {
    const BalanceState state(state_, width);
    state.header.balanced = 1;
    std::copy_n(inherited, width, state.balance);
  }
}

const std::int8_t* Balancer::balance() const {
  const BalanceState state(state_, ref_.config.format.keys.width);
  return state.header.balanced != 0 ? state.balance : nullptr;
}

void Balancer::store(Lane& lane) const {
  Pool& pool = ref_.runtime.pool;
  const std::size_t bytes = BalanceState::bytes(ref_.config.format.keys.width);
  Pool::NewBlock block = pool.allocate(bytes);
  std::memcpy(block.get(), state_, bytes);
  lane.attach(pool, kBalance, std::move(block));
  if (changed_) lane.attach(pool, kQueryMoments, nullptr);
}

void Balancer::add_queries(const float* rows, int count, int tokens) {
  const int width = ref_.config.format.keys.width;
  const BalanceState state(state_, width);
  state.header.tokens = std::min(state.header.tokens + tokens, kTokensRemembered);
  const float share =
      std::min(static_cast<float>(tokens) / static_cast<float>(state.header.tokens), 1.0F);
  for (int i = 0; i < width; ++i) {
    state.query_means[i] *= 1 - share;
    state.query_squares[i] *= 1 - share;
  }
  const float weight = share / static_cast<float>(count);
  for (int row = 0; row < count; ++row, rows += width) {
    for (int i = 0; i < width; ++i) {
      const float value = std::min(std::max(rows[i], -kLargestQuery), kLargestQuery);
      state.query_means[i] += weight * value;
      state.query_squares[i] += weight * value * value;
    }
  }
}

/// The tokens of a page that is not full are repeated to fill one.
void Balancer::measure(const Page& open, float* spreads) const {
  const LaneFormat& format = ref_.config.format;
  const PageView page(format, open);
  if (page.count == kPageTokens) return ref_.runtime.kernels.key_spreads(page, spreads);
  Scratch scratch;
  Page shape{.count = kPageTokens};
  shape.data = scratch.take<std::byte>(PageLayout(format, shape).bytes);
  const PageView full(format, shape);
  for (int slot = 0; slot < kPageTokens; ++slot) {
    copy_token(page, page.start + slot * page.count / kPageTokens, full, slot);
  }
  ref_.runtime.kernels.key_spreads(full, spreads);
}

bool Balancer::add_keys(const Page& open) {
  const int width = ref_.config.format.keys.width;
  const BalanceState state(state_, width);
  Scratch scratch;
  auto* spreads = scratch.take<float>(width);
  measure(open, spreads);
  state.header.pages = std::min(state.header.pages + 1, kPagesRemembered);
  const double share = 1.0 / state.header.pages;
  for (int i = 0; i < width; ++i) {
    const double before = state.key_spreads[i];
    const double now = spreads[i];
    state.key_spreads[i] =
        static_cast<float>(std::sqrt((1 - share) * before * before + share * now * now));
  }
  const bool changes = reconsider();
  changed_ = changed_ || changes;
  return changes;
}

bool Balancer::reconsider() {
  const SideFormat& format = ref_.config.format.keys;
  const BalanceState state(state_, format.width);
  Scratch scratch;
  const std::span<float> keys = scratch.span<float>(format.dim);
  const std::span<float> importance = scratch.span<float>(format.dim);
  std::copy_n(state.key_spreads, format.dim, keys.begin());
  if (!normalize(keys, ref_.config.rotary())) return false;

  const float cancelled = ref_.config.rounds_by_queries() ? 1 - kMeanShare : 0;
  for (int i = 0; i < format.dim; ++i) {
    const float mean = state.query_means[i];
    importance[i] = std::sqrt(std::max(state.query_squares[i] - cancelled * mean * mean, 0.0F));
  }
  const bool informed =
      state.header.tokens >= kFewestTokens && normalize(importance, ref_.config.rotary());
  (informed ? weigh_by_queries : guess_importance)(keys, importance);

  // The squared error is the keys' energy times the queries', and least if they are alike.
  float key_energy = 0;
  float query_energy = 0;
  float total = 0;
  for (int i = 0; i < format.dim; ++i) {
    const float key = keys[i] / (state.header.balanced != 0 ? balance_factor(state.balance[i]) : 1);
    key_energy += key * key;
    query_energy += importance[i] * importance[i] / (key * key);
    total += importance[i];
  }
  const bool first = state.header.pages == 1 && state.header.balanced == 0;
  const float wanted = first ? kGainAtFirst : (informed ? kGainToChange : kGainToChangeBlindly);
  if (key_energy * query_energy <= wanted * total * total) return false;

  for (int i = 0; i < format.dim; ++i) keys[i] /= std::sqrt(importance[i]);
  const float least = *std::min_element(keys.begin(), keys.end());
  for (int i = 0; i < format.dim; ++i) state.balance[i] = balance_byte(keys[i] / least);
  std::fill(state.balance + format.dim, state.balance + format.width, balance_byte(1));
  state.header.balanced = 1;
  return true;
}

std::size_t balance_bytes(const LayerConfig& config) {
  return BalanceState::bytes(config.format.keys.width);
}

bool valid_balance(const LayerConfig& config, const Lane& lane) {
  std::byte* block = lane.attachments[kBalance];
  if (block == nullptr) return true;
  const SideFormat& keys = config.format.keys;
  if (keys.bits == 0 || Pool::size_of(block) != BalanceState::bytes(keys.width)) return false;
  const BalanceState state(block, keys.width);
  return state.header.tokens >= 0 && state.header.tokens <= kTokensRemembered &&
         state.header.pages >= 0 && state.header.pages <= kPagesRemembered &&
         std::all_of(state.query_means, state.key_spreads + keys.width,
                     [](float number) { return std::isfinite(number); });
}

}  // namespace tightkv::detail
