// The header of a snapshot, as each released version has it. See docs/snapshot-format.md.
#pragma once

#include <array>
#include <cstdint>
#include <string>

#include "storage/container.h"
#include "storage/tables.h"

namespace tightkv::detail {

/// The one that is written. A new setting, column or attachment does not take a new one.
inline constexpr int kSnapshotVersion = 2;

enum SnapshotTensor : std::uint8_t { kLayers, kLanes, kProtected, kPages, kBlocks, kExtra };

/// All that differs between versions.
struct SnapshotHeader {
  /// Throws SnapshotError.
  static SnapshotHeader read(const ContainerReader& container);

  /// For a file of kSnapshotVersion.
  [[nodiscard]] Metadata metadata() const;

  /// In the order of SnapshotTensor.
  [[nodiscard]] std::array<TensorType, 6> tensors() const;

  std::string settings;
  Columns<LayerHeader> layers;
  Columns<LaneRow> lanes;
  Columns<PageRow> pages;
  bool narrow_pages = false;  // Their table is of int32.
};

}  // namespace tightkv::detail
