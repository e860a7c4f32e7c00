// The order in which attention reads pages, and what it prefetches.
//
// It goes from the newest page to the oldest, so that the softmax's sum soon nears its final value.
// A page's weights decide whether its value codes are needed. Those that are then have the time of
// one more page to arrive.

/// A logit may pass the reference by this much before the sums are rescaled, which makes that rare.
constexpr float kSlack = 4;

/// The pages whose weights may be waiting for their values.
constexpr int kWaitingSlots = 2;

constexpr Index kPagesAhead = 2;
constexpr Index kTranslatedTogether = 8;

/// A prefetch that misses the TLB stalls until its address is translated, and a virtual machine may
/// translate every 4 KiB apart. Touching several pages at once lets those walks overlap.
inline void translate_ahead(std::span<const Page> pages, std::size_t bytes) {
  constexpr std::size_t kSmallPage = 4096;
  for (const Page& page : pages.last(std::min<std::size_t>(pages.size(), kTranslatedTogether))) {
    for (std::size_t at = 0; at < bytes; at += kSmallPage) __builtin_prefetch(page.data + at, 0, 2);
  }
}

/// `worker.weigh(page, index, slot)` returns whether it needs the page's value codes. If so,
/// `worker.add_codes(words, slot)` follows before that slot is used again.
template <class Worker>
TIGHTKV_INLINE void walk_pages(const LaneFormat& format, std::span<const Page> pages,
                               Prefetcher& prefetcher, Worker& worker) {
  if (pages.empty()) return;
  // A latent's codes are always needed, and so are fetched with the rest.
  const std::size_t code_bytes =
      format.latent ? 0 : Index{format.values.width} * kPageTokens * format.values.bits / 8;
  const std::byte* waiting[kWaitingSlots]{};
  PageLayout layout(format, pages.back());
  const Page* laid_out = &pages.back();
  const auto layout_of = [&](const Page& page) TIGHTKV_INLINE_LAMBDA -> const PageLayout& {
    if (!PageLayout::same(page, *laid_out)) [[unlikely]]
      layout = PageLayout(format, *(laid_out = &page));
    return layout;
  };
  // All of a page but its value codes.
  const auto front_of = [&](Index i) TIGHTKV_INLINE_LAMBDA -> Prefetcher::Bytes {
    if (i < 0) return {};
    const PageLayout& parts = layout_of(pages[i]);
    return {pages[i].data,
            parts.values.bits != 0 && code_bytes != 0 ? parts.values.matrix : parts.bytes};
  };
  for (Index i = std::ssize(pages) - 1; i >= -kWaitingSlots; --i) {
    const int slot = i & 1;
    const Prefetcher::Bytes ahead = front_of(i - kPagesAhead);
    if (i > kPagesAhead && i % kTranslatedTogether == 0) {
      translate_ahead(pages.first(i - kPagesAhead), ahead.size());
    }
    const std::byte* codes = waiting[1 - slot];
    const Prefetcher::Bytes sooner =
        i == std::ssize(pages) - 1 ? front_of(i - 1)
                                   : Prefetcher::Bytes{codes, codes != nullptr ? code_bytes : 0};
    prefetcher.aim(sooner, ahead, waiting[slot] != nullptr);
    if (waiting[slot] != nullptr) {
      worker.add_codes(reinterpret_cast<const std::uint32_t*>(waiting[slot]), slot);
    }
    waiting[slot] = nullptr;
    if (i < 0) continue;
    const PageView page(layout_of(pages[i]), format.dtype, pages[i]);
    if (worker.weigh(page, i, slot)) waiting[slot] = page.values.matrix;
  }
}
