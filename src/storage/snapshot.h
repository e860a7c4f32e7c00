// The tensors of a snapshot. See docs/snapshot-format.md.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "storage/container.h"
#include "storage/contents.h"
#include "storage/settings.h"

namespace tightkv::detail {

struct LayerRow {
  std::int64_t length;
  std::int64_t horizon;
};

struct LaneRow {
  static constexpr std::int64_t kAbsent = -1;

  std::int64_t pages;
  std::array<std::int64_t, kAttachmentCount> attachment_bytes;
};

struct PageRow {
  std::int32_t first, last, count, capacity, anchors, listed, has_home;
};

enum SnapshotTensor : std::uint8_t { kLayers, kLanes, kProtected, kPages, kBlocks, kExtra };

inline constexpr std::array<TensorType, 6> kSnapshotTensors{{
    {"layers", "I64", 8, 2},
    {"lanes", "I64", 8, 5},
    {"protected", "I64", 8, 1},
    {"pages", "I32", 4, 7},
    {"blocks", "U8", 1, 1},
    {"extra", "U8", 1, 1},
}};

static_assert(sizeof(LayerRow) == kSnapshotTensors[kLayers].row_bytes() &&
                  sizeof(LaneRow) == kSnapshotTensors[kLanes].row_bytes() &&
                  sizeof(PageRow) == kSnapshotTensors[kPages].row_bytes(),
              "a change to these rows takes a new snapshot version");

void write_snapshot(Sink& sink, const CacheState& cache, const Settings& settings,
                    const Contents& contents, std::span<const std::byte> extra);

/// Throws SnapshotError or CacheFull. Whatever the source holds, what it returns is safe to use.
Draft read_snapshot(const Source& source, CacheState& cache, const Settings& settings,
                    std::vector<std::byte>& extra);

}  // namespace tightkv::detail
