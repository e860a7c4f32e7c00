// Attention over a run of pages, with an online softmax, by the faster of two kernels.

/// Panels pay for their lanes, used or not, and for turning the rows and the result on their side.
inline bool suits_panels(int rows, std::size_t pages) {
  constexpr int kFewestRows = std::max(16, 2 * kLanes);
  constexpr std::size_t kFewestPages = 3;
  return rows >= kFewestRows && 8 * rows >= 7 * round_up(rows, kLanes) && pages >= kFewestPages;
}

void attend(const LaneFormat& format, std::span<const Page> pages, const QueryRows& queries,
            const SoftmaxState& state) {
  Scratch scratch;
  if (suits_panels(queries.count, pages.size())) {
    PanelAttention(format, queries, state, scratch).run(pages);
  } else {
    StripAttention(format, queries, state, scratch).run(pages);
  }
}
