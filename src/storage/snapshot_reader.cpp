#include <algorithm>

#include "cache/eviction.h"
#include "lanes/filing.h"
#include "lanes/tally_block.h"
#include "storage/lane_checks.h"
#include "storage/snapshot.h"
#include "storage/versions.h"

namespace tightkv::detail {
namespace {

/// A page has a token of its own, which takes at least 32 channels at 2 bits, for keys and values.
constexpr std::uint64_t kLeastPageBytes = 16;

/// What a thread reads at a stretch. Segments at either end are verified twice.
constexpr std::uint64_t kBytesPerTask = 32 * kSegmentBytes;

/// Checks the tables against the cache and the file's size, and only then allocates any page.
class SnapshotReader {
 public:
  SnapshotReader(const Source& source, CacheState& cache)
      : container_(source, kSnapshotVersion),
        header_(SnapshotHeader::read(container_)),
        extents_(container_.locate(header_.tensors())),
        cursor_(container_, 0),
        cache_(cache),
        pending_(cache) {}

  PendingContents read(const Settings& settings, std::vector<std::byte>& extra, bool is_step) {
    settings.check(header_.settings);
    read_tables();
    // Where pages leave memory, each layer's do so before the next is read.
    const bool files = cache_.runtime.pool.file() != nullptr;
    if (!files) {
      check_room_for(cache_, block_bytes_ - tally_bytes_ / 2);
      read_blocks(destinations_);
    }
    for (std::size_t i = 0; i < pending_.layers.size(); ++i) {
      if (files) {
        read_blocks(std::span(destinations_).first(layer_starts_[i + 1]).subspan(layer_starts_[i]));
      }
      const LayerRef ref{cache_.runtime, cache_.layers[i], pending_.layers[i]};
      for (Lane& lane : ref.layer.lanes) {
        share_blocks(lane);
        settle_tally(lane, !is_step || cache_.policy.has_default_tally());
        check(i, fault_in(ref.config, cache_.policy, ref.layer, lane));
      }
      file_cold_pages(nullptr, ref);
    }
    extra = read_tensor<std::byte>(kExtra);
    return std::move(pending_);
  }

 private:
  /// A block of the file, and the place in the lane for its address.
  struct Destination {
    std::byte** data;
    std::uint64_t offset;
    std::size_t bytes;
  };

  [[nodiscard]] std::uint64_t rows(SnapshotTensor tensor) const { return extents_[tensor].rows; }

  template <class Cell>
  std::vector<Cell> read_tensor(SnapshotTensor tensor, std::size_t columns = 1) {
    // It grows as it is verified, so a file that only claims to be large takes no memory.
    const std::uint64_t count = rows(tensor) * columns;
    std::vector<Cell> cells;
    cursor_.seek(extents_[tensor].offset);
    while (cells.size() < count) {
      const std::size_t done = cells.size();
      cells.resize(std::min<std::uint64_t>(count, done + kSegmentBytes));
      cursor_.read(std::as_writable_bytes(std::span(cells).subspan(done)));
    }
    return cells;
  }

  template <class Row>
  std::vector<Row> read_table(SnapshotTensor tensor, const Columns<Row>& columns) {
    if (header_.tensors()[tensor].cell.bytes == sizeof(std::int64_t)) {
      return columns.rows_of(read_tensor<std::int64_t>(tensor, columns.size()));
    }
    const auto narrow = read_tensor<std::int32_t>(tensor, columns.size());
    return columns.rows_of(std::vector<std::int64_t>(narrow.begin(), narrow.end()));
  }

  static void check(std::size_t layer, std::string_view fault) {
    if (!fault.empty()) reject_damaged("layer ", layer, " has ", fault);
  }

  void read_tables() {
    std::size_t heads = 0;
    for (const LayerConfig& config : cache_.layers) heads += config.heads;
    if (rows(kLayers) != cache_.layers.size() || rows(kLanes) != heads ||
        rows(kPages) > rows(kBlocks) / kLeastPageBytes) {
      reject_damaged("its tables do not have the sizes that its settings and blocks imply");
    }
    const auto layer_rows = read_table(kLayers, header_.layers);
    const auto lane_rows = read_table(kLanes, header_.lanes);
    read_protected_positions();
    const auto page_rows = read_table(kPages, header_.pages);

    auto lane_row = lane_rows.begin();
    std::span<const PageRow> pages_left = page_rows;
    destinations_.reserve(page_rows.size() + lane_rows.size() * kAttachmentCount);
    for (std::size_t i = 0; i < layer_rows.size(); ++i) {
      check(i, fault_in(cache_.layers[i], layer_rows[i]));
      static_cast<LayerHeader&>(pending_.layers[i]) = layer_rows[i];
      pending_.layers[i].scored = layer_rows[i].scored && cache_.layers[i].scored;
      for (Lane& lane : pending_.layers[i].lanes) {
        const auto pages = static_cast<std::uint64_t>(lane_row->pages);
        if (pages > pages_left.size()) check(i, "more pages than the file lists");
        list_pages(i, lane, pages_left.first(pages));
        list_attachments(i, lane, *lane_row++);
        pages_left = pages_left.subspan(pages);
      }
      layer_starts_.push_back(destinations_.size());
    }
    if (!pages_left.empty() || block_bytes_ != rows(kBlocks)) {
      reject_damaged("it holds pages or bytes that belong to no head");
    }
  }

  void read_protected_positions() {
    try {
      pending_.protected_positions =
          checked_protected(cache_, read_tensor<std::int64_t>(kProtected));
    } catch (const std::invalid_argument&) {
      reject_damaged("it protects positions that cannot be protected");
    }
  }

  void list_pages(std::size_t layer, Lane& lane, std::span<const PageRow> page_rows) {
    const LayerConfig& config = cache_.layers[layer];
    lane.pages.reserve(page_rows.size());  // So that their addresses stay.
    for (const PageRow& row : page_rows) {
      const Page* previous = lane.pages.empty() ? nullptr : &lane.pages.back();
      check(layer, fault_in(config, pending_.layers[layer], row, previous));
      lane.pages.push_back(static_cast<const Page&>(row));
      lane.held += row.count;
      if (row.shares) continue;
      list_block(layer, lane.pages.back().data, PageLayout(config.format, lane.pages.back()).bytes);
    }
  }

  void list_attachments(std::size_t layer, Lane& lane, const LaneRow& row) {
    for (const auto& [name, which] : kStoredAttachments) {
      const std::int64_t bytes = row.attachment_bytes[which];
      if (bytes == LaneRow::kAbsent) continue;
      list_block(layer, lane.attachments[which], bytes);
      if (which != kTally) continue;
      pending_.layers[layer].scored = cache_.layers[layer].scored;
      tally_bytes_ += bytes;
      lane.tallied = bytes / std::int64_t{sizeof(float)};
      if (bytes % sizeof(float) != 0 || lane.tallied > lane.held) {
        check(layer, "scores for tokens that it does not hold");
      }
    }
  }

  void list_block(std::size_t layer, std::byte*& data, std::uint64_t bytes) {
    if (bytes > rows(kBlocks) - block_bytes_) check(layer, "more bytes than the file holds");
    destinations_.push_back({&data, extents_[kBlocks].offset + block_bytes_, bytes});
    block_bytes_ += bytes;
  }

  void read_blocks(std::span<const Destination> blocks) {
    if (blocks.empty()) return;
    const std::uint64_t bytes = blocks.back().offset + blocks.back().bytes - blocks.front().offset;
    const std::size_t tasks = bytes / kBytesPerTask + 1;
    cache_.runtime.executor.run_if(tasks > 1, tasks, [&](std::size_t task) {
      const std::size_t begin = blocks.size() * task / tasks;
      const std::size_t end = blocks.size() * (task + 1) / tasks;
      ContainerReader::Cursor own(container_, 0);
      ContainerReader::Cursor& cursor = task == 0 ? cursor_ : own;
      for (const Destination& block : blocks.subspan(begin, end - begin)) {
        *block.data = cache_.runtime.pool.allocate(block.bytes).release();
        cursor.seek(block.offset);
        cursor.read({*block.data, block.bytes});
      }
    });
  }

  /// The pages that have no bytes yet are those that share the previous one's.
  static void share_blocks(Lane& lane) {
    for (std::size_t i = 1; i < lane.pages.size(); ++i) {
      if (lane.pages[i].data == nullptr) lane.pages[i].data = lane.pages[i - 1].data;
    }
  }

  /// Makes it as short as it was when saved, or drops it.
  void settle_tally(Lane& lane, bool wanted) {
    if (lane.attachments[kTally] == nullptr) return;
    Scratch scratch;
    store_tally(cache_.runtime.pool, lane, load_tally(lane, wanted ? lane.tallied : 0, scratch));
    if (!wanted) lane.attach(cache_.runtime.pool, kTally, nullptr);
  }

  const ContainerReader container_;
  const SnapshotHeader header_;
  const std::vector<Extent> extents_;  // For each SnapshotTensor.
  ContainerReader::Cursor cursor_;
  CacheState& cache_;
  PendingContents pending_;
  std::vector<Destination> destinations_;
  std::vector<std::size_t> layer_starts_{0};  // Among those; and their number.
  std::uint64_t block_bytes_ = 0;
  std::uint64_t tally_bytes_ = 0;
};

}  // namespace

PendingContents read_snapshot(const Source& source, CacheState& cache, const Settings& settings,
                              std::vector<std::byte>& extra, bool is_step) {
  return SnapshotReader(source, cache).read(settings, extra, is_step);
}

std::string read_snapshot_settings(const Source& source) {
  return with_defaults(SnapshotHeader::read(ContainerReader(source, kSnapshotVersion)).settings);
}

}  // namespace tightkv::detail
