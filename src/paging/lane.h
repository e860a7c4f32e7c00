#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <span>
#include <vector>

#include "common/limits.h"
#include "formats/page.h"
#include "paging/pool.h"

namespace tightkv::detail {

/// Blocks that a lane holds beside its pages. Forks share them, so they are replaced, never edited.
enum Attachment : std::uint8_t {
  kQueryMoments,  // For query-aware rounding.
  kHomeAnchor,    // Only in files of version 1. Pages have their own copy, so it is never read.
  kTally,         // The policy's running score for each token; see lanes/tally_block.h.
  kPolicyMemory,  // What else the policy remembers.
  kBalance,       // What the balance of new pages follows.
  kQuerySample,   // The queries that summaries are fitted to.
  kSummaries,     // Stand-ins for evicted tokens.
  kTallyChanges,  // These three let a rollback take queries back; see eviction/undo.h.
  kEarlierMemory,
  kLastCall,
  kWorkingSet,  // See lanes/working_set.h. It is never saved, and so comes last.
  kAttachmentCount,
};

/// A lane, but for its pages.
struct LaneHeader {
  std::int64_t held = 0;     // Tokens in the pages.
  std::int64_t tallied = 0;  // The oldest so many have an entry in kTally.
  bool short_tally = false;  // Each takes 16 bits.
  std::array<std::byte*, kAttachmentCount> attachments{};
};

/// One KV head of one layer of one sequence. Its pages are in order of position, and none is empty:
/// first those of the sinks, which hold nothing else, then sealed ones, then open ones. Only
/// splicing, and pages that stay floats, put open ones among the sealed.
/// Neighbours share a block where an edit has cut a page in two.
struct Lane : LaneHeader {
  static constexpr std::size_t kNotEdited = std::numeric_limits<std::size_t>::max();

  std::vector<Page> pages;
  std::size_t undo_index = kNotEdited;  // Belongs to Transaction.

  void attach(Pool& pool, Attachment which, Pool::NewBlock block) noexcept {
    pool.retire(attachments[which]);
    attachments[which] = block.release();
  }

  /// Shares the attachments of a lane with other pages. Any that it has are no newer than the call.
  void learn_from(const Lane& other) noexcept {
    attachments = other.attachments;
    attachments[kWorkingSet] = nullptr;
  }

  /// Call when tokens leave from anywhere but the end.
  void forget_recent_calls(Pool& pool) noexcept {
    for (const Attachment which : {kTallyChanges, kEarlierMemory, kLastCall, kWorkingSet})
      attach(pool, which, nullptr);
  }

  template <class T>
  [[nodiscard]] const T* attachment(Attachment which) const {
    return reinterpret_cast<const T*>(attachments[which]);
  }
};

/// A layer, but for its lanes.
struct LayerHeader {
  std::int64_t length = 0;   // Tokens seen.
  std::int64_t horizon = 0;  // The window has freed what lay between the sinks and this position.
  bool edited = false;       // Tokens were removed or turned, so it is no model's work on a prefix.
  bool new_defaults = true;  // If not, it was saved under a policy's first defaults, which stay.
  bool scored = false;       // The default policy follows its queries.
  bool sampled = false;      // It starts a sample of them too, for summaries. This is not saved.
};

struct Layer : LayerHeader {
  std::vector<Lane> lanes;
};

/// Calls `visit(entries)` for each run of pages that share their bytes.
template <class Visit>
void for_each_shared_run(std::span<const Page> pages, const Visit& visit) {
  while (!pages.empty()) {
    std::size_t count = 1;
    while (count < pages.size() && pages[count].data == pages.front().data) ++count;
    visit(pages.first(count));
    pages = pages.subspan(count);
  }
}

/// Visits the attachments, and the pages from index `first_page` on.
template <class Visit>
void for_each_block(const LaneHeader& header, const std::vector<Page>& pages,
                    std::size_t first_page, const Visit& visit) {
  for (std::size_t i = first_page; i < pages.size(); ++i) visit(pages[i].data);
  for (std::byte* attachment : header.attachments) {
    if (attachment != nullptr) visit(attachment);
  }
}

template <class Visit>
void for_each_block(const std::vector<Layer>& layers, const Visit& visit) {
  for (const Layer& layer : layers) {
    for (const Lane& lane : layer.lanes) for_each_block(lane, lane.pages, 0, visit);
  }
}

}  // namespace tightkv::detail
