#include "eviction/recent_queries.h"
#include "lanes/gather.h"

#include <bit>
#include <cstddef>
#include <cstring>
#include <limits>
#include <utility>

#include "eviction/tally.h"
#include "lanes/cut.h"

namespace tightkv::detail {
namespace {

/// The start of the block. Then come int32 positions[tokens], then queries[tokens][group][dim].
struct Header {
  std::int32_t tokens;
  std::int32_t group;
  float scale;
  float softcap;
};

static_assert(sizeof(Header) == 16 && offsetof(Header, tokens) == 0 &&
                  offsetof(Header, group) == 4 && offsetof(Header, scale) == 8 &&
                  offsetof(Header, softcap) == 12,
              "snapshots hold these bytes; keep anything more in a new attachment");

class Memory {
 public:
  Memory(const LaneFormat& format, std::byte* block)
      : header(*reinterpret_cast<Header*>(block)),
        positions(reinterpret_cast<std::int32_t*>(block + sizeof(Header))),
        queries(MutableTensor::contiguous(positions + header.tokens, format.dtype, header.tokens,
                                          header.group, format.queries().dim)) {}

  static std::size_t token_bytes(const LaneFormat& format, std::size_t group) {
    return group * format.queries().dim * size_of(format.dtype);
  }

  static std::size_t bytes(const LaneFormat& format, const Header& header) {
    return sizeof header +
           header.tokens * (sizeof(std::int32_t) + token_bytes(format, header.group));
  }

  Header header;
  std::int32_t* positions;
  MutableTensor queries;
};

/// Writes `row`, clamped to the range of the memory's type.
void store_query(const Kernels& kernels, std::span<float> row, const Memory& memory, int token,
                 int member) {
  const MutableTensor& queries = memory.queries;
  const auto limit = std::bit_cast<float>(overflow_of(queries.dtype) - 1);
  for (float& value : row) value = std::clamp(value, -limit, limit);
  kernels.store_row(row.data(), static_cast<int>(queries.shape[2]), row_of(queries, token, member),
                    queries.dtype, 1);
}

void move_in_lane(const LayerRef& ref, const PositionRange& gap, Lane& lane) {
  std::byte* old = lane.attachments[kPolicyMemory];
  if (old == nullptr) return;
  const LaneFormat& format = ref.config.format;
  const Kernels& kernels = ref.runtime.kernels;
  Pool::NewBlock block = ref.runtime.pool.allocate(Pool::size_of(old));
  std::memcpy(block.get(), old, Pool::size_of(old));
  const Memory memory(format, block.get());
  Scratch scratch;
  const std::span<float> row = scratch.span<float>(format.queries().width);
  for (int token = 0; token < memory.header.tokens; ++token) {
    const std::int64_t by = gap.closed(memory.positions[token]) - memory.positions[token];
    memory.positions[token] += static_cast<std::int32_t>(by);
    for (int member = 0; by != 0 && member < memory.header.group; ++member) {
      kernels.load_row(row_of(memory.queries, token, member), format.dtype, 1, format.queries().dim,
                       row.data());
      kernels.turn(*ref.config.rope, by, row.data(), 1, format.queries().width);
      store_query(kernels, row, memory, token, member);
    }
  }
  lane.attach(ref.runtime.pool, kPolicyMemory, std::move(block));
}

/// A block with the header, which starts with the tokens [begin, end) of the lane's present one.
Pool::NewBlock block_from(const LayerRef& ref, const Lane& lane, const Header& header, int begin,
                          int end) {
  const LaneFormat& format = ref.config.format;
  Pool::NewBlock block = ref.runtime.pool.allocate(Memory::bytes(format, header));
  std::memcpy(block.get(), &header, sizeof header);
  if (begin == end) return block;
  const Memory old(format, lane.attachments[kPolicyMemory]);
  const Memory memory(format, block.get());
  std::copy(old.positions + begin, old.positions + end, memory.positions);
  std::memcpy(memory.queries.data, row_of(old.queries, begin, 0),
              (end - begin) * Memory::token_bytes(format, header.group));
  return block;
}

/// How many of the tokens remembered lie before `position`.
int remembered_before(const LaneFormat& format, const Lane& lane, std::int64_t position) {
  if (lane.attachments[kPolicyMemory] == nullptr) return 0;
  const Memory memory(format, lane.attachments[kPolicyMemory]);
  const std::span positions(memory.positions, memory.header.tokens);
  return static_cast<int>(std::lower_bound(positions.begin(), positions.end(), position) -
                          positions.begin());
}

void remember_in_lane(const LayerRef& ref, const Queries& queries, int most, int head) {
  const LaneFormat& format = ref.config.format;
  Lane& lane = ref.layer.lanes[head];
  const auto added = static_cast<int>(std::min<std::int64_t>(most, queries.tokens()));
  const std::int64_t first_position = ref.layer.length - added;

  // Queries of another number of heads make way.
  const auto* old = lane.attachment<Header>(kPolicyMemory);
  const int usable = old != nullptr && old->group == queries.group
                         ? remembered_before(format, lane, first_position)
                         : 0;
  const int kept = std::min(usable, most - added);
  const Header header{kept + added, queries.group, queries.scale, queries.softcap};
  Pool::NewBlock block = block_from(ref, lane, header, usable - kept, usable);
  const Memory memory(format, block.get());
  Scratch scratch;
  const std::span<float> row = scratch.span<float>(format.queries().width);
  for (int token = 0; token < added; ++token) {
    memory.positions[kept + token] = static_cast<std::int32_t>(first_position + token);
    for (int member = 0; member < queries.group; ++member) {
      queries.load(ref.runtime.kernels, head,
                   (queries.tokens() - added + token) * queries.group + member, row.data());
      store_query(ref.runtime.kernels, row, memory, kept + token, member);
    }
  }
  lane.attach(ref.runtime.pool, kPolicyMemory, std::move(block));
}

}  // namespace

RecentQueries recent_queries(const LaneFormat& format, const Lane& lane, int window) {
  if (lane.attachments[kPolicyMemory] == nullptr) return {};
  const Memory memory(format, lane.attachments[kPolicyMemory]);
  const Header& header = memory.header;
  const int tokens = std::min(header.tokens, window);
  const Tensor all{memory.queries.data, memory.queries.dtype, memory.queries.shape,
                   memory.queries.strides};
  return {
      {slice_of(all, header.tokens - tokens, tokens), header.group, header.scale, header.softcap},
      std::span(memory.positions, header.tokens).last(tokens)};
}

void remember_queries(const LayerRef& ref, const Queries& queries, int window, int spare) {
  for (int head = 0; head < ref.config.heads; ++head)
    remember_in_lane(ref, queries, window + spare, head);
}

void RecentQueryScorer::observe(const LayerRef& ref, const Queries& queries) const {
  const bool may_be_draft = queries.tokens() <= kRollbackReach;
  remember_queries(ref, queries, window_, may_be_draft ? static_cast<int>(queries.tokens()) : 0);
}

void RecentQueryScorer::truncate(const LayerRef& ref) const {
  for (Lane& lane : ref.layer.lanes) {
    if (lane.attachments[kPolicyMemory] == nullptr) continue;
    Header header = *lane.attachment<Header>(kPolicyMemory);
    const int kept = remembered_before(ref.config.format, lane, ref.layer.length);
    if (kept == std::exchange(header.tokens, kept)) continue;
    lane.attach(ref.runtime.pool, kPolicyMemory,
                kept != 0 ? block_from(ref, lane, header, 0, kept) : nullptr);
  }
}

void RecentQueryScorer::close_gap(const LayerRef& ref, const PositionRange& gap) const {
  for (Lane& lane : ref.layer.lanes) move_in_lane(ref, gap, lane);
}

bool RecentQueryScorer::valid_memory(const LayerConfig& config, const Lane& lane) const {
  return lane.attachments[kTally] == nullptr && valid_queries(config.format, lane);
}

bool RecentQueryScorer::valid_queries(const LaneFormat& format, const Lane& lane) const {
  std::byte* block = lane.attachments[kPolicyMemory];
  if (block == nullptr) return true;
  if (Pool::size_of(block) < sizeof(Header)) return false;
  const Header& header = *lane.attachment<Header>(kPolicyMemory);
  if (header.tokens < 1 || header.tokens > window_ + kRollbackReach || header.group < 1 ||
      header.group > std::numeric_limits<int>::max() / header.tokens ||
      Pool::size_of(block) != Memory::bytes(format, header)) {
    return false;
  }
  const std::span positions(Memory(format, block).positions, header.tokens);
  return positions.front() >= 0 && std::is_sorted(positions.begin(), positions.end());
}

std::int64_t RecentQueryScorer::add_mean_attention(const LayerRef& ref, const Lane& lane,
                                                   std::span<float> scores) const {
  const auto [queries, positions] = recent_queries(ref.config.format, lane, window_);
  const auto rows = static_cast<int>(queries.rows());
  Scratch scratch;
  const LoadedQueries loaded(ref.runtime.kernels, queries, 0, 0, rows, scratch);
  for (int row = 0; row < rows; ++row) loaded.newest[row] = positions[row / queries.group];
  const std::span<float> weights(scratch.zeros<float>(lane.pages.size() * kPageTokens),
                                 lane.pages.size() * kPageTokens);
  weigh_pages(ref, lane.pages, loaded.for_kernels(ref.config.rotary()), Reduction::kSum,
              weights.data());
  for (float& weight : weights) weight /= static_cast<float>(rows);
  fold_page_weights(lane.pages, weights.data(), Reduction::kSum, scores.data());
  return positions[0];
}

}  // namespace tightkv::detail
