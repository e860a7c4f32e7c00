#include "lanes/summaries.h"

#include <bit>

namespace tightkv::detail {
namespace {

/// The start of a kSummaries block. For each 64 summaries there follow float offsets[64], and an
/// open page that lists its positions.
struct alignas(64) SummariesHeader {
  std::int32_t count;
};

constexpr std::size_t kOffsetBytes = sizeof(float) * kPageTokens;

/// Calls `visit(shape, first, at)` for the page that holds the summaries from number `first` on,
/// whose offsets are at byte `at`. Returns the size of the block.
template <class Visit>
std::size_t lay_out(const LaneFormat& format, int count, const Visit& visit) {
  std::size_t at = sizeof(SummariesHeader);
  for (int first = 0; first < count; first += kPageTokens) {
    const int own = std::min(count - first, kPageTokens);
    const Page shape{.count = static_cast<std::uint8_t>(own),
                     .capacity = static_cast<std::uint8_t>(round_up(own, kCapacityStep)),
                     .listed = true};
    visit(shape, first, at);
    at += kOffsetBytes + PageLayout(format, shape).bytes;
  }
  return at;
}

std::size_t block_bytes(const LaneFormat& format, int count) {
  return lay_out(format, count, [](const Page&, int, std::size_t) {});
}

/// Calls `visit(page, offsets, first)` for each page of a block.
template <class Visit>
void for_each_summary_page(const LaneFormat& format, std::byte* block, const Visit& visit) {
  if (block == nullptr) return;
  const int count = reinterpret_cast<const SummariesHeader*>(block)->count;
  lay_out(format, count, [&](Page shape, int first, std::size_t at) {
    shape.data = block + at + kOffsetBytes;
    PageView page(format, shape);
    page.first = page.positions[0];
    page.last = page.positions[page.count - 1];
    visit(page, reinterpret_cast<float*>(block + at), first);
  });
}

void store_clamped(const Kernels& kernels, std::vector<float> row, Side side, const PageView& page,
                   int slot) {
  const auto limit = std::bit_cast<float>(overflow_of(page.dtype) - 1);
  for (float& value : row) value = std::clamp(value, -limit, limit);
  kernels.store_tokens(Tensor::contiguous(row.data(), DType::kFloat32, 1, 1, std::ssize(row)), 0,
                       side, page, slot);
}

/// -1 if there are none.
std::int64_t newest_summary(const LaneFormat& format, const Lane& lane) {
  std::int64_t newest = -1;
  for_each_summary_page(format, lane.attachments[kSummaries],
                        [&](const PageView& page, const float*, int) { newest = page.last; });
  return newest;
}

}  // namespace

int summary_count(const Lane& lane) {
  const auto* header = lane.attachment<SummariesHeader>(kSummaries);
  return header != nullptr ? header->count : 0;
}

std::size_t summary_bytes(const LaneFormat& format, int count) {
  return count == 0 ? 0 : sizeof(Block) + block_bytes(format, count);
}

std::vector<Summary> read_summaries(const LayerRef& ref, const Lane& lane) {
  std::vector<Summary> summaries(summary_count(lane));
  const auto read_page = [&](const PageView& page, const float* offsets, int first) {
    for (const Side side : {Side::kKeys, Side::kValues}) {
      const std::size_t width = side_of(page, side).width;
      Scratch scratch;
      auto* row = scratch.take<float>(kPageTokens * width);
      ref.runtime.kernels.decode(page, side, row);
      for (int slot = 0; slot < page.count; ++slot, row += width) {
        Summary& summary = summaries[first + slot];
        summary.position = page.positions[slot];
        summary.offset = offsets[slot];
        (side == Side::kKeys ? summary.key : summary.value).assign(row, row + width);
      }
    }
  };
  for_each_summary_page(ref.config.format, lane.attachments[kSummaries], read_page);
  return summaries;
}

void write_summaries(const LayerRef& ref, Lane& lane, std::span<const Summary> summaries) {
  Pool& pool = ref.runtime.pool;
  if (summaries.empty()) return lane.attach(pool, kSummaries, nullptr);
  const auto count = static_cast<int>(summaries.size());
  Pool::NewBlock block = pool.allocate_zeroed(block_bytes(ref.config.format, count));
  reinterpret_cast<SummariesHeader*>(block.get())->count = count;
  const auto write_page = [&](const PageView& page, float* offsets, int first) {
    for (int slot = 0; slot < page.count; ++slot) {
      const Summary& summary = summaries[first + slot];
      page.positions[slot] = summary.position;
      offsets[slot] = summary.offset;
      store_clamped(ref.runtime.kernels, summary.key, Side::kKeys, page, slot);
      store_clamped(ref.runtime.kernels, summary.value, Side::kValues, page, slot);
    }
  };
  for_each_summary_page(ref.config.format, block.get(), write_page);
  lane.attach(pool, kSummaries, std::move(block));
}

void drop_summaries_from(const LayerRef& ref, Lane& lane, std::int64_t position) {
  if (newest_summary(ref.config.format, lane) < position) return;
  std::vector<Summary> summaries = read_summaries(ref, lane);
  std::erase_if(summaries, [&](const Summary& summary) { return summary.position >= position; });
  write_summaries(ref, lane, summaries);
}

void move_summaries(const LayerRef& ref, Lane& lane, const PositionRange& gap) {
  if (newest_summary(ref.config.format, lane) < gap.stop) return;
  std::vector<Summary> summaries = read_summaries(ref, lane);
  for (Summary& summary : summaries) {
    if (summary.position < gap.stop) continue;
    summary.position -= static_cast<std::int32_t>(gap.size());
    ref.runtime.kernels.turn(*ref.config.rope, -gap.size(), summary.key.data(), 1,
                             ref.config.format.keys.width);
  }
  write_summaries(ref, lane, summaries);
}

void attend_to_summaries(const Kernels& kernels, const LaneFormat& format, const Lane& lane,
                         QueryRows queries, const SoftmaxState& state) {
  const auto attend = [&](const Page& page, const float* offsets, int /*first*/) {
    queries.offsets = offsets;
    kernels.attend(format, {&page, 1}, queries, state);
  };
  for_each_summary_page(format, lane.attachments[kSummaries], attend);
}

bool valid_summaries(const LayerConfig& config, const LayerHeader& layer, const Lane& lane) {
  std::byte* block = lane.attachments[kSummaries];
  if (block == nullptr) return true;
  if (config.window != 0 || Pool::size_of(block) < sizeof(SummariesHeader)) return false;
  const int count = summary_count(lane);
  if (count < 1 || count > kMaxSummaries ||
      Pool::size_of(block) != block_bytes(config.format, count)) {
    return false;
  }
  bool ordered = true;
  std::int64_t previous = -1;
  for_each_summary_page(config.format, block, [&](const PageView& page, const float*, int) {
    for (const std::int32_t position : std::span(page.positions, page.count)) {
      ordered = ordered && position > previous;
      previous = position;
    }
  });
  return ordered && previous < layer.length;
}

}  // namespace tightkv::detail
