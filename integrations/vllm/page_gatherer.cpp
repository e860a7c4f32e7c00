#include "vllm/page_gatherer.h"

namespace tightkv::detail {

PageGatherer::PageGatherer(const Kernels& kernels, const PagedPools& pools, std::int64_t sequence,
                           int first_head, int heads, std::int64_t begin, std::int64_t end,
                           Scratch& scratch)
    : kernels_(kernels),
      pools_(pools),
      sequence_(sequence),
      first_head_(first_head),
      heads_(heads),
      next_(begin),
      end_(end),
      sides_{{{&pools.keys, nullptr, nullptr}, {&pools.values, nullptr, nullptr}}} {
  for (Rows& rows : sides_) {
    rows.current = scratch.take<const std::byte*>(kPageTokens);
    rows.upcoming = scratch.take<const std::byte*>(std::size_t{kPageTokens} * heads);
  }
  page_.data = scratch.zeros<std::byte>(PageLayout(pools.format, page_).bytes);
  look_ahead();
}

bool PageGatherer::advance() {
  if (upcoming_ == 0) return false;
  page_.first = static_cast<std::int32_t>(next_);
  page_.last = static_cast<std::int32_t>(next_ + upcoming_ - 1);
  page_.count = upcoming_;
  for (const Rows& rows : sides_) {
    for (int slot = 0; slot < kPageTokens; ++slot)
      rows.current[slot] = rows.upcoming[slot * heads_];
  }
  next_ += upcoming_;
  look_ahead();
  return true;
}

const Page& PageGatherer::gather(int head) {
  const PageView view(pools_.format, page_);
  kernels_.engines->gather_keys(rows_of(sides_[0], head), view);
  kernels_.engines->gather_values(rows_of(sides_[1], head), view);
  return page_;
}

void PageGatherer::look_ahead() {
  upcoming_ = static_cast<int>(std::min<std::int64_t>(kPageTokens, end_ - next_));
  if (upcoming_ == 0) return;
  const std::int64_t page_size = pools_.keys.shape[1];
  for (int token = 0; token < kPageTokens; ++token) {
    // Spare slots repeat the last token, so that nothing unwritten in a pool is ever read.
    const std::int64_t position = next_ + std::min(token, upcoming_ - 1);
    const std::int64_t page = index_at(pools_.block_table, sequence_, position / page_size);
    for (const Rows& rows : sides_) {
      const std::byte* row = address_of(*rows.pool, page, position % page_size, first_head_);
      const std::ptrdiff_t step = rows.pool->strides[2] * size_of(rows.pool->element);
      for (int head = 0; head < heads_; ++head) {
        rows.upcoming[token * heads_ + head] = row + head * step;
      }
    }
  }
}

/// While a head is gathered, an equal share of the upcoming rows is fetched, in the order of
/// tokens. That makes long runs of memory in both layouts.
ScatteredRows PageGatherer::rows_of(const Rows& rows, int head) const {
  const Array& pool = *rows.pool;
  return {rows.current, head * pool.strides[2] * size_of(pool.element), pool.element,
          static_cast<int>(pool.shape[3]), rows.upcoming + head * kPageTokens};
}

}  // namespace tightkv::detail
