#include "rows/statistics.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

#include <cstring>

#include "lanes/balance.h"
#include "lanes/rounding.h"
#include "paging/transaction.h"

namespace tightkv::detail {
namespace {

using Checksum = std::uint64_t;

struct Place {
  Attachment attachment;
  std::size_t offset;
  std::size_t bytes;
};

std::array<Place, 2> places_of(const LayerConfig& config) {
  const std::size_t balance = balance_bytes(config);
  return {{{kBalance, sizeof(Checksum), balance},
           {kQueryMoments, sizeof(Checksum) + balance, moments_bytes(config.format.keys.width)}}};
}

Checksum checksum_of(const std::byte* bytes, const StatisticsLayout& layout) {
  return XXH3_64bits(bytes + sizeof(Checksum),
                     sizeof(std::uint16_t) * layout.words() - sizeof(Checksum));
}

/// How many sealed blocks follow this one, if they are fewer than `limit`.
std::optional<std::size_t> age_of(const Lane& lane, const Page& block, std::size_t limit) {
  std::size_t age = 0;
  for (auto page = lane.pages.rbegin(); page->data != block.data; ++page) {
    if (page->sealed() && page->data != (page + 1)->data && ++age == limit) return std::nullopt;
  }
  return age;
}

}  // namespace

StatisticsLayout::StatisticsLayout(const LayerConfig& config, int set_aside) {
  if (set_aside == 0 || !config.rounds_by_queries()) return;
  chunk_words = Record::room_for_a_chunk(config.format, set_aside);
  if (chunk_words == 0) return;
  const Place last = places_of(config).back();
  // With an odd number, each chunk comes round to both sides.
  chunks = ceil_div(last.offset + last.bytes, sizeof(std::uint16_t) * chunk_words) | 1;
  if (chunks > Chunk::kMost) chunks = 0;
}

std::optional<Chunk> chunk_for(const LayerConfig& config, const StatisticsLayout& layout,
                               const Lane& lane, const Page& block, Side side,
                               std::uint16_t* room) {
  if (layout.chunks == 0 || lane.attachments[kBalance] == nullptr) return std::nullopt;
  const std::optional<std::size_t> age = age_of(lane, block, 2 * layout.chunks);
  if (!age) return std::nullopt;
  std::fill_n(room, layout.words(), 0);
  auto* bytes = reinterpret_cast<std::byte*>(room);
  for (const auto& [attachment, offset, size] : places_of(config)) {
    if (lane.attachments[attachment] != nullptr)
      std::memcpy(bytes + offset, lane.attachments[attachment], size);
  }
  const Checksum checksum = checksum_of(bytes, layout);
  std::memcpy(bytes, &checksum, sizeof checksum);
  const std::size_t number = (2 * *age + (side == Side::kKeys ? 0 : 1)) % layout.chunks;
  return Chunk{number, {room + number * layout.chunk_words, layout.chunk_words}};
}

ArrivingStatistics::ArrivingStatistics(const LayerConfig& config, int set_aside, std::size_t tokens)
    : layout_(config, set_aside) {
  if (2 * (tokens / kPageTokens) < layout_.chunks) layout_.chunks = 0;  // They could not be whole.
  words_.resize(config.heads * layout_.words());
}

void ArrivingStatistics::add(int head, const std::optional<Chunk>& chunk) {
  if (!chunk || chunk->number >= layout_.chunks) return;
  const std::lock_guard lock(mutex_);
  std::copy(chunk->words.begin(), chunk->words.end(),
            &words_[head * layout_.words() + chunk->number * layout_.chunk_words]);
}

void ArrivingStatistics::attach(const LayerRef& ref) {
  if (layout_.chunks == 0) return;
  Pool& pool = ref.runtime.pool;
  for (int head = 0; head < ref.config.heads; ++head) {
    const auto* bytes = reinterpret_cast<const std::byte*>(&words_[head * layout_.words()]);
    const Checksum checksum = checksum_of(bytes, layout_);
    if (std::memcmp(bytes, &checksum, sizeof checksum) != 0) continue;
    Lane& lane = ref.layer.lanes[head];
    Transaction transaction(pool);
    transaction.edit(lane, lane.pages.size());
    for (const auto& [attachment, offset, size] : places_of(ref.config)) {
      Pool::NewBlock block = pool.allocate(size);
      std::memcpy(block.get(), bytes + offset, size);
      lane.attach(pool, attachment, std::move(block));
    }
    if (valid_balance(ref.config, lane) && valid_moments(ref.config, lane)) transaction.commit();
  }
}

}  // namespace tightkv::detail
