#include "engines/cactus/gaps.h"

#include <numeric>

#include "lanes/pack.h"
#include "lanes/read.h"

namespace tightkv::detail {

void keep_rows(Transaction& transaction, const LayerRef& ref,
               std::span<const std::int64_t> numbers) {
  std::vector<std::uint8_t> keep;
  for (Lane& lane : ref.layer.lanes) {
    keep.clear();
    for (const std::int64_t number : positions_of(ref.config, lane)) {
      keep.push_back(std::binary_search(numbers.begin(), numbers.end(), number) ? 1 : 0);
    }
    transaction.edit(lane, 0);
    keep_tokens(ref, lane, keep);
  }
}

void close_gaps(const LayerRef& ref) noexcept {
  const auto after_sinks = static_cast<std::int32_t>(std::min(ref.layer.length, ref.config.sinks));
  for (Lane& lane : ref.layer.lanes) {
    std::int32_t next = after_sinks;
    for (Page& page : std::span(lane.pages).subspan(pages_before(lane, after_sinks))) {
      page.first = next;
      next += page.count;
      page.last = next - 1;
      if (!page.listed) continue;
      const PageView view(ref.config.format, page);
      std::iota(view.positions, view.positions + page.count, page.first);
    }
    ref.layer.length = next;
  }
  ref.layer.horizon = 0;
}

}  // namespace tightkv::detail
