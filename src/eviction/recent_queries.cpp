#include "eviction/recent_queries.h"

#include <bit>
#include <cstddef>
#include <cstring>
#include <limits>

#include "eviction/tally.h"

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
                                          header.group, format.keys.dim)) {}

  static std::size_t token_bytes(const LaneFormat& format, std::size_t group) {
    return group * format.keys.dim * size_of(format.dtype);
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
  const std::span<float> row = scratch.span<float>(format.keys.width);
  for (int token = 0; token < memory.header.tokens; ++token) {
    const std::int64_t by = gap.closed(memory.positions[token]) - memory.positions[token];
    memory.positions[token] += static_cast<std::int32_t>(by);
    for (int member = 0; by != 0 && member < memory.header.group; ++member) {
      kernels.load_row(row_of(memory.queries, token, member), format.dtype, 1, format.keys.dim,
                       row.data());
      kernels.turn(*ref.config.rope, by, row.data(), 1, format.keys.width);
      store_query(kernels, row, memory, token, member);
    }
  }
  lane.attach(ref.runtime.pool, kPolicyMemory, std::move(block));
}

void remember_in_lane(const LayerRef& ref, const Queries& queries, int window, int head) {
  const LaneFormat& format = ref.config.format;
  Lane& lane = ref.layer.lanes[head];
  const std::size_t token_bytes = Memory::token_bytes(format, queries.group);
  const auto added = static_cast<int>(std::min<std::int64_t>(window, queries.tokens()));
  const std::int64_t first_position = ref.layer.length - added;

  // Queries of tokens that were rolled back make way, as do those of another number of heads.
  std::optional<Memory> old;
  if (lane.attachments[kPolicyMemory] != nullptr)
    old.emplace(format, lane.attachments[kPolicyMemory]);
  int usable = old && old->header.group == queries.group ? old->header.tokens : 0;
  while (usable != 0 && old->positions[usable - 1] >= first_position) --usable;
  const int kept = std::min(usable, window - added);

  const Header header{kept + added, queries.group, queries.scale, queries.softcap};
  Pool::NewBlock block = ref.runtime.pool.allocate(Memory::bytes(format, header));
  std::memcpy(block.get(), &header, sizeof header);
  const Memory memory(format, block.get());
  if (kept != 0) {
    std::copy_n(old->positions + usable - kept, kept, memory.positions);
    std::memcpy(memory.queries.data, row_of(old->queries, usable - kept, 0), kept * token_bytes);
  }
  Scratch scratch;
  const std::span<float> row = scratch.span<float>(format.keys.width);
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

void remember_queries(const LayerRef& ref, const Queries& queries, int window) {
  for (int head = 0; head < ref.config.heads; ++head) remember_in_lane(ref, queries, window, head);
}

void move_recent_queries(const LayerRef& ref, const PositionRange& gap) {
  for (Lane& lane : ref.layer.lanes) move_in_lane(ref, gap, lane);
}

bool valid_recent_queries(const LaneFormat& format, const Lane& lane, int window) {
  std::byte* block = lane.attachments[kPolicyMemory];
  if (block == nullptr) return lane.attachments[kTally] == nullptr;
  if (Pool::size_of(block) < sizeof(Header)) return false;
  const Header& header = *lane.attachment<Header>(kPolicyMemory);
  if (header.tokens < 1 || header.tokens > window || header.group < 1 ||
      header.group > std::numeric_limits<int>::max() / header.tokens ||
      Pool::size_of(block) != Memory::bytes(format, header)) {
    return false;
  }
  const std::span positions(Memory(format, block).positions, header.tokens);
  return positions.front() >= 0 && std::is_sorted(positions.begin(), positions.end());
}

std::int64_t add_mean_attention(const LayerRef& ref, const Lane& lane, std::span<float> scores) {
  const Memory memory(ref.config.format, lane.attachments[kPolicyMemory]);
  const Header& header = memory.header;
  const Queries queries{
      {memory.queries.data, memory.queries.dtype, memory.queries.shape, memory.queries.strides},
      header.group,
      header.scale,
      header.softcap};
  const auto rows = static_cast<int>(queries.rows());
  Scratch scratch;
  const LoadedQueries loaded(ref.runtime.kernels, queries, 0, 0, rows, scratch);
  for (int row = 0; row < rows; ++row) loaded.newest[row] = memory.positions[row / header.group];
  const std::span<float> weights(scratch.zeros<float>(lane.pages.size() * kPageTokens),
                                 lane.pages.size() * kPageTokens);
  ref.runtime.kernels.weigh(ref.config.format, lane.pages, loaded.for_kernels(ref.config.rotary()),
                            Reduction::kSum, weights.data());
  for (float& weight : weights) weight /= static_cast<float>(rows);
  fold_page_weights(lane, weights.data(), Reduction::kSum, scores.data());
  return memory.positions[0];
}

}  // namespace tightkv::detail
