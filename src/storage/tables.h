// What a snapshot says of each layer, lane and page. To store more, add {name, member, default} or
// an attachment here, and check it in lane_checks.cpp. Never change a line that is released.
#pragma once

#include <array>
#include <cstdint>
#include <string_view>
#include <utility>

#include "paging/lane.h"
#include "storage/columns.h"

namespace tightkv::detail {

inline constexpr auto kLayerColumns = std::to_array<Column<LayerHeader>>({
    {"length", Member<&LayerHeader::length>()},
    {"horizon", Member<&LayerHeader::horizon>(), 0},
    {"edited", Member<&LayerHeader::edited>(), 0},
    {"new_defaults", Member<&LayerHeader::new_defaults>(), 0},
    {"scored", Member<&LayerHeader::scored>(), 0},
});

/// A file lists positions as they now are, so it has no `shift`.
struct PageRow : Page {
  bool shares = false;  // Its tokens are in later slots of the previous page's bytes.
};

inline constexpr auto kPageColumns = std::to_array<Column<PageRow>>({
    {"first", Member<&Page::first>()},
    {"last", Member<&Page::last>()},
    {"count", Member<&Page::count>()},
    {"capacity", Member<&Page::capacity>()},
    {"anchors", Member<&Page::anchors>()},
    {"listed", Member<&Page::listed>(), 0},
    {"has_home", Member<&Page::homes>(), 0},
    {"start", Member<&Page::start>(), 0},
    {"turn", Member<&Page::turn>(), 0},
    {"shares", Member<&PageRow::shares>(), 0},
    {"gaps", Member<&Page::gaps>(), 0},
    {"balanced", Member<&Page::balanced>(), 0},
});

struct StoredAttachment {
  std::string_view name;
  Attachment which;
};

/// In the order in which they follow a lane's pages.
inline constexpr auto kStoredAttachments = std::to_array<StoredAttachment>({
    {"query_moments", kQueryMoments},
    {"home_anchor", kHomeAnchor},
    {"tally", kTally},
    {"policy_memory", kPolicyMemory},
    {"balance", kBalance},
    {"query_sample", kQuerySample},
    {"summaries", kSummaries},
    {"tally_changes", kTallyChanges},
    {"earlier_memory", kEarlierMemory},
    {"last_call", kLastCall},
});

static_assert(kStoredAttachments.size() == kWorkingSet, "name each attachment above");

struct LaneRow {
  static constexpr std::int64_t kAbsent = -1;

  std::int64_t pages;
  std::array<std::int64_t, kStoredAttachments.size()> attachment_bytes;
};

template <Attachment kWhich>
struct BytesOf {
  template <class Row>
  static auto& in(Row& row) {
    return row.attachment_bytes[kWhich];
  }
};

template <std::size_t... kIndex>
constexpr auto lane_columns(std::index_sequence<kIndex...> /*attachments*/) {
  return std::to_array<Column<LaneRow>>({
      {"pages", Member<&LaneRow::pages>()},
      {kStoredAttachments[kIndex].name, BytesOf<kStoredAttachments[kIndex].which>(),
       LaneRow::kAbsent}...,
  });
}

inline constexpr auto kLaneColumns =
    lane_columns(std::make_index_sequence<kStoredAttachments.size()>());

}  // namespace tightkv::detail
