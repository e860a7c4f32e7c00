constexpr Index kCacheLine = 64;

/// Fetches what comes next while a page is worked on. A burst would stall on the core's few miss
/// buffers and then leave memory idle, so every inner loop calls `tick`, and the lines are spread
/// over the ticks.
class Prefetcher {
 public:
  using Bytes = std::span<const std::byte>;

  /// Fetches the rest of the last aim at once. Expects as many ticks as followed the last aim of
  /// this `kind`, 0 or 1.
  TIGHTKV_INLINE void aim(Bytes first, Bytes second = {}, int kind = 0) {
    while (next_ < end_ || !second_.empty()) fetch_some();
    expected_[kind_] = std::max(ticks_, 1U);
    kind_ = kind;
    ticks_ = 0;
    next_ = first.data();
    end_ = next_ + first.size();
    second_ = second;
    quota_ = static_cast<std::uint32_t>(first.size() + second.size()) / expected_[kind] + 1;
  }

  TIGHTKV_INLINE void tick() {
    ++ticks_;
    fetch_some();
  }

 private:
  static constexpr std::uint32_t kTypicalTicks = 16;

  TIGHTKV_INLINE void fetch_some() {
    if (next_ >= end_) {
      if (second_.empty()) return;
      next_ = second_.data();
      end_ = next_ + second_.size();
      second_ = {};
    }
    const std::byte* line = next_;
    const std::byte* stop = std::min(line + quota_, end_);
    do {
      __builtin_prefetch(line, 0, 2);
      pin_pointer(line += kCacheLine);
    } while (line < stop);
    next_ = line;
  }

  const std::byte* next_ = nullptr;
  const std::byte* end_ = nullptr;
  Bytes second_;
  Index quota_ = 0;  // Bytes to a tick.
  std::uint32_t ticks_ = kTypicalTicks;
  std::uint32_t expected_[2]{kTypicalTicks, kTypicalTicks};
  int kind_ = 0;
};
