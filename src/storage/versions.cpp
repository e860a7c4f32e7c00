#include "storage/versions.h"

#include <algorithm>

namespace tightkv::detail {
namespace {

/// The metadata must have these keys, and no other.
template <std::size_t kCount>
std::array<std::string, kCount> values_of(const Metadata& metadata,
                                          const std::array<std::string_view, kCount>& keys) {
  for (const auto& [key, value] : metadata) {
    if (std::find(keys.begin(), keys.end(), key) == keys.end()) reject_unknown("metadata", key);
  }
  std::array<std::string, kCount> values;
  for (std::size_t i = 0; i < kCount; ++i) {
    const auto found = metadata.find(keys[i]);
    if (found == metadata.end()) reject_damaged("its metadata has no ", keys[i]);
    values[i] = found->second;
  }
  return values;
}

SnapshotHeader read_version_1(const Metadata& metadata) {
  const auto [settings] = values_of<1>(metadata, {"settings"});
  return {
      settings, Columns<LayerHeader>::named(kLayerColumns, "length horizon"),
      Columns<LaneRow>::named(kLaneColumns, "pages query_moments home_anchor tally policy_memory"),
      Columns<PageRow>::named(kPageColumns, "first last count capacity anchors listed has_home"),
      /*narrow_pages=*/true};
}

constexpr std::array<std::string_view, 4> kVersion2Keys{"settings", "layers", "lanes", "pages"};

SnapshotHeader read_version_2(const Metadata& metadata) {
  const auto [settings, layers, lanes, pages] = values_of(metadata, kVersion2Keys);
  return {settings, Columns<LayerHeader>::named(kLayerColumns, layers),
          Columns<LaneRow>::named(kLaneColumns, lanes),
          Columns<PageRow>::named(kPageColumns, pages)};
}

constexpr std::array kReaders{read_version_1, read_version_2};
static_assert(kReaders.size() == kSnapshotVersion, "each version keeps its reader");

}  // namespace

SnapshotHeader SnapshotHeader::read(const ContainerReader& container) {
  return kReaders[container.version() - 1](container.metadata());
}

Metadata SnapshotHeader::metadata() const {
  const std::array values{settings, layers.names(), lanes.names(), pages.names()};
  Metadata metadata;
  for (std::size_t i = 0; i < values.size(); ++i) metadata.emplace(kVersion2Keys[i], values[i]);
  return metadata;
}

std::array<TensorType, 6> SnapshotHeader::tensors() const {
  return {{{"layers", kI64, layers.size()},
           {"lanes", kI64, lanes.size()},
           {"protected", kI64},
           {"pages", narrow_pages ? kI32 : kI64, pages.size()},
           {"blocks", kU8},
           {"extra", kU8}}};
}

}  // namespace tightkv::detail
