#include "lanes/rounding.h"

#include <new>

namespace tightkv::detail {
namespace {

constexpr int kWidestRounded = 256;  // The matrix grows as the square, its factoring as the cube.
constexpr int kSampleEvery = 4;      // Positions.
constexpr int kSamplesRemembered = 128;  // Any longer, and float16 would lose each single update.
constexpr float kDamping = 0.5F;         // Added to a diagonal whose mean is 1.

/// The start of a kQueryMoments block. The matrix of formats/moments.h follows.
struct alignas(64) MomentsHeader {
  std::int32_t samples;  // At most kSamplesRemembered.
};

const std::uint16_t* matrix_of(const MomentsHeader* header) {
  return reinterpret_cast<const std::uint16_t*>(header + 1);
}

std::size_t moments_bytes(int width) {
  return sizeof(MomentsHeader) + sizeof(std::uint16_t) * moments_offset(width, width);
}

bool rounds_by_queries(const LayerConfig& config) {
  return config.format.keys.gaussian_step != 0 && config.format.keys.width <= kWidestRounded;
}

}  // namespace

void observe_for_rounding(const LayerRef& ref, const Queries& queries) {
  if (!rounds_by_queries(ref.config)) return;
  const std::int64_t start = ref.layer.length - queries.tokens();
  const std::int64_t end = ceil_div(ref.layer.length, kSampleEvery);
  const std::int64_t first = std::max(ceil_div(start, kSampleEvery), end - kSamplesRemembered);
  const auto samples = static_cast<int>(end - first);
  if (samples == 0) return;

  const int width = ref.config.format.keys.width;
  const int rows = samples * queries.group;
  const std::size_t bytes = moments_bytes(width);
  const bool worth_threads = bytes * (rows + 8) * ref.config.heads >= std::size_t{1} << 20;
  ref.runtime.executor.run_if(worth_threads, ref.config.heads, [&](std::size_t head) {
    Lane& lane = ref.layer.lanes[head];
    Scratch scratch;
    auto* sample = scratch.take<float>(static_cast<std::size_t>(rows) * width);
    for (std::int64_t row = 0; row < rows; ++row) {
      const std::int64_t token = (first + row / queries.group) * kSampleEvery - start;
      queries.load(ref.runtime.kernels, static_cast<int>(head),
                   token * queries.group + row % queries.group, sample + row * width);
    }
    if (const std::int64_t turn = newest_turn(lane); turn != 0) {
      ref.runtime.kernels.turn(*ref.config.rope, -turn, sample, rows,
                               width);  // As they meet new keys.
    }
    const auto* old = lane.attachment<MomentsHeader>(kQueryMoments);
    const int total = std::min(samples + (old != nullptr ? old->samples : 0), kSamplesRemembered);
    Pool::NewBlock block = ref.runtime.pool.allocate_zeroed(bytes);
    reinterpret_cast<MomentsHeader*>(block.get())->samples = total;
    ref.runtime.kernels.update_moments(
        old != nullptr ? matrix_of(old) : nullptr,
        static_cast<float>(total - samples) / static_cast<float>(total), sample, rows, width,
        reinterpret_cast<std::uint16_t*>(block.get() + sizeof(MomentsHeader)));
    lane.attach(ref.runtime.pool, kQueryMoments, std::move(block));
  });
}

bool valid_moments(const LayerConfig& config, const Lane& lane) {
  const auto* moments = lane.attachment<MomentsHeader>(kQueryMoments);
  return moments == nullptr || (rounds_by_queries(config) &&
                                Pool::size_of(lane.attachments[kQueryMoments]) ==
                                    moments_bytes(config.format.keys.width) &&
                                moments->samples >= 0 && moments->samples <= kSamplesRemembered);
}

std::size_t feedback_size(const LayerConfig& config) {
  const auto width = static_cast<std::size_t>(config.format.keys.width);
  return rounds_by_queries(config) ? width * width : 0;
}

const float* key_feedback(const LayerRef& ref, const Lane& lane, float* room) {
  const auto* moments = lane.attachment<MomentsHeader>(kQueryMoments);
  if (moments == nullptr) return nullptr;
  ref.runtime.kernels.factor_moments(matrix_of(moments), ref.config.format.keys.width, kDamping,
                                     room);
  return room;
}

}  // namespace tightkv::detail
