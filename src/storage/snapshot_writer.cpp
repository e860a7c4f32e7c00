#include <algorithm>

#include "lanes/filing.h"
#include "lanes/tally_block.h"
#include "storage/snapshot.h"
#include "storage/versions.h"

namespace tightkv::detail {
namespace {

std::int64_t attachment_bytes(const Lane& lane, Attachment which) {
  if (lane.attachments[which] == nullptr) return LaneRow::kAbsent;
  // A tally's block may go on with the scores of tokens that were rolled back.
  if (which == kTally) return lane.tallied * std::int64_t{sizeof(float)};
  return static_cast<std::int64_t>(Pool::size_of(lane.attachments[which]));
}

struct Tables {
  Tables(const CacheState& cache, const Contents& contents) {
    for (std::size_t i = 0; i < contents.layers.size(); ++i) {
      const Layer& layer = contents.layers[i];
      layers.push_back(static_cast<const LayerHeader&>(layer));
      for (const Lane& lane : layer.lanes) add(cache.layers[i].format, lane);
    }
  }

  void add(const LaneFormat& format, const Lane& lane) {
    LaneRow row{std::ssize(lane.pages), {}};
    for (const auto& [name, which] : kStoredAttachments) {
      row.attachment_bytes[which] = attachment_bytes(lane, which);
      block_bytes += std::max<std::int64_t>(row.attachment_bytes[which], 0);
    }
    lanes.push_back(row);
    for_each_shared_run(lane.pages, [&](std::span<const Page> entries) {
      for (const Page& page : entries) pages.push_back({page, &page != entries.data()});
      block_bytes += PageLayout(format, entries.front()).bytes;
    });
  }

  std::vector<LayerHeader> layers;
  std::vector<LaneRow> lanes;
  std::vector<PageRow> pages;
  std::uint64_t block_bytes = 0;
};

/// Unused slots may hold tokens that were rolled back or removed, so they are written as zeros.
void write_block(ContainerWriter& writer, const LaneFormat& format, std::span<const Page> entries) {
  const PageView from(format, entries.front());
  const std::size_t bytes = PageLayout(format, from).bytes;
  if (from.count == from.capacity && from.shift == 0) return writer.write({from.data, bytes});
  Scratch scratch;
  auto* const block = scratch.zeros<std::byte>(bytes);
  const auto in_block = [&](Page page) {
    page.data = block;
    page.shift = 0;
    return PageView(format, page);
  };
  for (const Page& page : entries) copy_tokens(PageView(format, page), in_block(page));
  copy_common_parts(from, in_block(from));
  writer.write({block, bytes});
}

void write_lane(ContainerWriter& writer, const Pool& pool, const LaneFormat& format,
                const Lane& lane) {
  for_each_shared_run(lane.pages, [&](std::span<const Page> entries) {
    Scratch scratch;
    write_block(writer, format, fetched(pool, format, entries, scratch));
  });
  for (const auto& [name, which] : kStoredAttachments) {
    const std::int64_t bytes = attachment_bytes(lane, which);
    if (bytes <= 0) continue;
    Scratch scratch;
    writer.write(which == kTally ? std::as_bytes(load_tally(lane, lane.tallied, scratch))
                                 : std::span<const std::byte>(lane.attachments[which], bytes));
  }
}

}  // namespace

void write_snapshot(Sink& sink, const CacheState& cache, const Settings& settings,
                    const Contents& contents, std::span<const std::byte> extra) {
  const Tables tables(cache, contents);
  const SnapshotHeader header{settings.text(),
                              Columns<LayerHeader>::needed_for(kLayerColumns, tables.layers),
                              Columns<LaneRow>::needed_for(kLaneColumns, tables.lanes),
                              Columns<PageRow>::needed_for(kPageColumns, tables.pages)};
  const std::array<std::uint64_t, 6> rows{
      tables.layers.size(), tables.lanes.size(), contents.protected_positions.size(),
      tables.pages.size(),  tables.block_bytes,  extra.size()};
  ContainerWriter writer(sink, kSnapshotVersion, header.metadata(), header.tensors(), rows);
  const auto write_cells = [&](std::span<const std::int64_t> cells) {
    writer.write(std::as_bytes(cells));
  };
  write_cells(header.layers.cells_of(tables.layers));
  write_cells(header.lanes.cells_of(tables.lanes));
  write_cells(contents.protected_positions);
  write_cells(header.pages.cells_of(tables.pages));
  for (std::size_t i = 0; i < contents.layers.size(); ++i) {
    for (const Lane& lane : contents.layers[i].lanes) {
      write_lane(writer, cache.runtime.pool, cache.layers[i].format, lane);
    }
  }
  writer.write(extra);
  writer.finish();
}

}  // namespace tightkv::detail
