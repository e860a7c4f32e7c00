// Attention over a run of pages, with an online softmax, by the faster of two kernels.

/// Panels pay for their lanes, used or not, and for turning the rows and the result on their side.
/// They gain in the softmax, which counts for less in a wide head.
inline bool suits_panels(int rows, int width, std::size_t pages) {
  constexpr int kFewestRows = std::max(16, 2 * kLanes);
  constexpr int kWideHead = 256;
  constexpr std::size_t kFewestPages = 3;
  return rows >= (width >= kWideHead ? 3 * kFewestRows / 2 : kFewestRows) &&
         8 * rows >= 7 * round_up(rows, kLanes) && pages >= kFewestPages;
}

void attend(const LaneFormat& format, std::span<const Page> pages, const QueryRows& queries,
            const SoftmaxState& state) {
  Scratch scratch;
  if (suits_panels(queries.count, format.values.width, pages.size())) {
    PanelAttention(format, queries, state, scratch).run(pages);
  } else {
    StripAttention(format, queries, state, scratch).run(pages);
  }
}
