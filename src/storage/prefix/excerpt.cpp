#include "storage/prefix/excerpt.h"

#include <algorithm>

#include "lanes/cut.h"
#include "storage/prefix/splice.h"
#include "storage/snapshot.h"

namespace tightkv::detail {
namespace {

/// A rope matters only once keys move, and an engine may learn it late.
CacheOptions without_rope(CacheOptions options) {
  for (LayerOptions& layer : options.layers) layer.rope.reset();
  return options;
}

bool is_as_computed(const SequenceState& sequence, const Piece& piece) {
  for (std::size_t index = 0; index < sequence.layers.size(); ++index) {
    const LayerConfig& config = sequence.cache->layers[index];
    if (sequence.layers[index].length < piece.stop) return false;
    for (const Lane& lane : sequence.layers[index].lanes) {
      for (auto i = page_reaching(lane, piece.start); i < pages_before(lane, piece.stop); ++i) {
        const Page& page = lane.pages[i];
        const bool never_sealed =
            !config.format.seals() || (page.last < config.sinks && !page.sealed());
        if (page.turn != 0 || page.stretch != 1 ||
            (page.precision != Precision::kFormat && !never_sealed))
          return false;
      }
    }
  }
  return true;
}

}  // namespace

Excerpts::Excerpts(const Cache& cache) : cache_(cache), settings_(without_rope(cache.options())) {}

std::optional<std::vector<std::byte>> Excerpts::write(const Piece& piece, ExcerptForm form) const {
  const LockedSequence sequence(*piece.sequence);
  if (!is_as_computed(*sequence, piece)) return std::nullopt;
  const Part::Kind kind = form == ExcerptForm::kSealed ? Part::kSealed : Part::kRecent;
  PendingContents contents = cut_part(*sequence, {kind, piece.stop, 0, piece.start});
  for (std::size_t i = 0; i < contents.layers.size(); ++i) {
    Layer& layer = contents.layers[i];
    layer.edited = true;  // Its pages may start at any slot.
    for (std::size_t head = 0; head < layer.lanes.size(); ++head) {
      Lane& lane = layer.lanes[head];
      if (form == ExcerptForm::kWithStatistics)
        lane.attachments = sequence->layers[i].lanes[head].attachments;
      // No snapshot has a sealed page after an open one.
      const auto after_sinks = lane.pages.begin() + static_cast<std::ptrdiff_t>(pages_before(
                                                        lane, sequence->cache->layers[i].sinks));
      if (!std::is_partitioned(after_sinks, lane.pages.end(),
                               [](const Page& page) { return page.sealed(); }))
        return std::nullopt;
    }
  }
  MemorySink sink;
  write_snapshot(sink, *sequence->cache, settings_, contents, {});
  return std::move(sink.written);
}

Sequence Excerpts::read(std::span<const std::byte> bytes, std::int64_t tokens) const {
  const std::shared_ptr<CacheState>& cache = Access::state(cache_);
  std::vector<std::byte> extra;
  const OwnedContents owned(cache, read_snapshot(MemorySource(bytes), *cache, settings_, extra));
  const std::int64_t length = owned.contents().layers.front().length;
  for (const Layer& layer : owned.contents().layers) {
    for (const Lane& lane : layer.lanes) {
      if (layer.length != length || lane.held != tokens ||
          lane.pages.front().first != length - tokens)
        reject("holds other tokens than its key says");
    }
  }
  return sequence_from(cache, owned.contents());
}

}  // namespace tightkv::detail
