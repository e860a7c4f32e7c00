constexpr Index kCacheLine = 64;

/// Fetches the next page while this one is worked on. A burst would stall on the core's few miss
/// buffers and then leave memory idle, so every inner loop calls `tick`, and the page's lines are
/// spread over as many ticks as the last page took.
class Prefetcher {
 public:
  TIGHTKV_INLINE void aim(const LaneFormat& format, const Page& page) {
    aim(page.data, static_cast<Index>(PageLayout(format, page).bytes));
  }

  TIGHTKV_INLINE void aim_at_keys(const LaneFormat& format, const Page& page) {
    aim(page.data, static_cast<Index>(PageLayout(format, page).keys.end));
  }

  TIGHTKV_INLINE void tick() {
    ++ticks_;
    const std::byte* line = next_;
    const std::byte* stop = line + std::min(quota_, end_ - line);
    for (; line < stop; line += kCacheLine) __builtin_prefetch(line, 0, 2);
    next_ = stop;
  }

 private:
  static constexpr Index kTypicalTicks = 16;

  TIGHTKV_INLINE void aim(const std::byte* data, Index bytes) {
    next_ = data;
    end_ = data + bytes;
    quota_ = round_up(ceil_div(bytes, ticks_ > 1 ? ticks_ : kTypicalTicks), kCacheLine);
    ticks_ = 0;
  }

  const std::byte* next_ = nullptr;
  const std::byte* end_ = nullptr;
  Index quota_ = 0;  // Bytes to a tick.
  Index ticks_ = 0;
};

constexpr std::size_t kTranslatedTogether = 8;

/// A prefetch that misses the TLB stalls until its address is translated, and a virtual machine may
/// translate every 4 KiB apart. Touching several pages at once lets those walks overlap. The first
/// two of `pages` are left to the Prefetcher.
inline void translate_ahead(const LaneFormat& format, std::span<const Page> pages) {
  constexpr std::size_t kSmallPage = 4096;
  for (std::size_t i = 2; i < std::min(pages.size(), 2 + kTranslatedTogether); ++i) {
    const std::size_t bytes = PageLayout(format, pages[i]).bytes;
    for (std::size_t at = 0; at < bytes; at += kSmallPage)
      __builtin_prefetch(pages[i].data + at, 0, 2);
  }
}
