#include "lanes/rounding.h"

#include <new>

#include "lanes/balance.h"
#include "lanes/seal.h"

namespace tightkv::detail {
namespace {

constexpr int kSampleEvery = 4;          // Positions.
constexpr int kSamplesRemembered = 128;  // Any longer, and float16 would lose each single update.
constexpr float kDamping = 0.25F;        // Added to a diagonal whose mean is 1.
constexpr std::int64_t kAhead = 2048;

/// The start of a kQueryMoments block. The matrix of formats/moments.h follows.
struct alignas(64) MomentsHeader {
  std::int32_t samples;  // At most kSamplesRemembered.
};

const std::uint16_t* matrix_of(const MomentsHeader* header) {
  return reinterpret_cast<const std::uint16_t*>(header + 1);
}

/// A lane that was put together from stored tokens has pages to seal before it would have samples.
bool catches_up(const LayerRef& ref, const Lane& lane) {
  const auto* moments = lane.attachment<MomentsHeader>(kQueryMoments);
  return ref.layer.edited && ref.config.rounds_by_queries() &&
         (moments == nullptr || moments->samples < kSamplesRemembered);
}

/// The positions `every * i - phase` among a call's, for `tokens` values of i from `first`.
/// Heads differ in phase, so that every decoding step has the same work. All start at position 0.
struct Sample {
  Sample(const LayerRef& ref, const Queries& queries, int head)
      : every(catches_up(ref, ref.layer.lanes[head]) ? 1 : kSampleEvery), phase(head % every) {
    const std::int64_t start = ref.layer.length - queries.tokens();
    const std::int64_t end = ceil_div(ref.layer.length + phase, every);
    first = std::max(start == 0 ? 0 : ceil_div(start + phase, every), end - kSamplesRemembered);
    tokens = static_cast<int>(end - first);
  }

  [[nodiscard]] std::int64_t position(std::int64_t i) const {
    return std::max<std::int64_t>((first + i) * every - phase, 0);
  }

  int every;
  int phase;
  std::int64_t first;
  int tokens;
};

/// A key is asked about from ever further away, so its moments are those of queries that stand
/// anywhere in the next kAhead positions. The distances are spread evenly by the golden ratio.
void move_ahead(const LayerRef& ref, const Sample& sample, int group, float* rows) {
  const LayerConfig& config = ref.config;
  const std::int64_t most = config.window != 0 ? std::min(config.window, kAhead) : kAhead;
  const int width = config.format.keys.width;
  for (int i = 0; i < sample.tokens; ++i) {
    ref.runtime.kernels.turn(*config.rope, (golden_fraction(sample.first + i) * most) >> 32,
                             rows + std::ptrdiff_t{i} * group * width, group, width);
  }
}

/// Overwrites `rows`, [tokens][group][width].
void add_moments(const LayerRef& ref, Lane& lane, const Sample& sample, int group, float* rows) {
  const int width = ref.config.format.keys.width;
  const int count = sample.tokens * group;
  if (ref.config.rotary() != nullptr) move_ahead(ref, sample, group, rows);
  if (const std::int8_t* balance = balance_of(ref.config, lane)) {
    for (float* row = rows; row != rows + std::ptrdiff_t{count} * width; row += width) {
      // Their length does not matter, and must not overflow.
      for (int i = 0; i < width; ++i) row[i] *= balance_factor(balance[i]) * 0x1p-16F;
    }
  }
  const auto* old = lane.attachment<MomentsHeader>(kQueryMoments);
  const int total =
      std::min(sample.tokens + (old != nullptr ? old->samples : 0), kSamplesRemembered);
  Pool::NewBlock block = ref.runtime.pool.allocate_zeroed(moments_bytes(width));
  reinterpret_cast<MomentsHeader*>(block.get())->samples = total;
  ref.runtime.kernels.update_moments(
      old != nullptr ? matrix_of(old) : nullptr,
      static_cast<float>(total - sample.tokens) / static_cast<float>(total), rows, count, width,
      reinterpret_cast<std::uint16_t*>(block.get() + sizeof(MomentsHeader)));
  lane.attach(ref.runtime.pool, kQueryMoments, std::move(block));
}

}  // namespace

std::size_t moments_bytes(int width) {
  return sizeof(MomentsHeader) + sizeof(std::uint16_t) * moments_offset(width, width);
}

bool samples_queries(const LayerRef& ref, const Queries& queries, int head) {
  return ref.config.format.keys.bits != 0 && Sample(ref, queries, head).tokens != 0;
}

void observe_for_rounding(const LayerRef& ref, const Queries& queries, int head) {
  if (!samples_queries(ref, queries, head)) return;
  const Sample sample(ref, queries, head);
  const Kernels& kernels = ref.runtime.kernels;
  Lane& lane = ref.layer.lanes[head];
  const int width = ref.config.format.keys.width;
  const int count = sample.tokens * queries.group;
  const std::int64_t start = ref.layer.length - queries.tokens();
  Scratch scratch;
  auto* rows = scratch.take<float>(static_cast<std::size_t>(count) * width);
  auto* whole = scratch.take<float>(ref.config.format.queries().width);  // With any latent's part.
  for (std::int64_t row = 0; row < count; ++row) {
    const std::int64_t token = sample.position(row / queries.group) - start;
    queries.load(kernels, head, token * queries.group + row % queries.group, whole);
    std::fill(std::copy_n(whole, ref.config.format.keys.dim, rows + row * width),
              rows + (row + 1) * width, 0.0F);
  }
  if (const std::int64_t turn = newest_turn(lane); turn != 0) {
    kernels.turn(*ref.config.rope, -turn, rows, count, width);  // As they meet new keys.
  }
  Balancer balancer(ref, lane, scratch);
  balancer.add_queries(rows, count, sample.tokens);
  // A first balance is settled now, so that these queries can guide the pages that it is for.
  const PageRange due = pages_due(ref, lane);
  if (due.begin != due.end && (due.begin == 0 || !lane.pages[due.begin - 1].sealed())) {
    balancer.add_keys(lane.pages[due.begin]);
  }
  balancer.store(lane);
  if (ref.config.rounds_by_queries()) add_moments(ref, lane, sample, queries.group, rows);
}

void observe_for_rounding(const LayerRef& ref, const Queries& queries) {
  if (ref.config.format.keys.bits == 0) return;
  const int width = ref.config.format.keys.width;
  const std::size_t bytes =
      ref.config.rounds_by_queries() ? moments_bytes(width) : sizeof(float) * width;
  const int rows = Sample(ref, queries, 0).tokens * queries.group;
  const bool worth_threads = bytes * (rows + 8) * ref.config.heads >= std::size_t{1} << 20;
  ref.runtime.executor.run_if(worth_threads, ref.config.heads, [&](std::size_t head) {
    observe_for_rounding(ref, queries, static_cast<int>(head));
  });
}

bool valid_moments(const LayerConfig& config, const Lane& lane) {
  const auto* moments = lane.attachment<MomentsHeader>(kQueryMoments);
  return moments == nullptr || (config.rounds_by_queries() &&
                                Pool::size_of(lane.attachments[kQueryMoments]) ==
                                    moments_bytes(config.format.keys.width) &&
                                moments->samples >= 0 && moments->samples <= kSamplesRemembered);
}

std::size_t feedback_size(const LayerConfig& config) {
  const auto width = static_cast<std::size_t>(config.format.keys.width);
  return config.rounds_by_queries() ? width * width : 0;
}

const float* key_feedback(const LayerRef& ref, const Lane& lane, float* room) {
  const auto* moments = lane.attachment<MomentsHeader>(kQueryMoments);
  if (moments == nullptr) return nullptr;
  ref.runtime.kernels.factor_moments(matrix_of(moments), ref.config.format.keys.width, kDamping,
                                     room);
  return room;
}

}  // namespace tightkv::detail
