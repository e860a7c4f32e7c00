#include "lanes/skipping.h"

#include <cmath>

#include "lanes/gather.h"

namespace tightkv::detail {
namespace {

/// A page is skipped below this fraction of an even share, so all skipped ones together have at
/// most this fraction of the weight.
constexpr float kNegligible = 0.125F;

/// Shares are taken to be those of at least so many pages. Fewer have little to gain.
constexpr std::size_t kFewestPages = 64;

constexpr std::size_t kNewestPages = 2;  // They are floats, and cost what six others do.

}  // namespace

void attend_skipping(const Runtime& runtime, const LaneFormat& format, std::span<const Page> pages,
                     const PageRange& own, QueryRows queries, const SoftmaxState& state) {
  if (own.size() == 0) return;
  queries.skip_share = kNegligible / static_cast<float>(std::max(pages.size(), kFewestPages));
  const PageWeights weights = queries.page_weights;
  const auto attend = [&](std::size_t begin, std::size_t end) {
    if (begin >= end) return;
    queries.page_weights =
        begin >= own.begin && end <= own.end ? weights.from_page(begin) : PageWeights{};
    attend_pages(runtime, format, pages.subspan(begin, end - begin), queries, state);
  };
  // A page is judged by the sum so far, and most weight tends to lie on the first and the newest.
  // If those are another thread's, their weight is borrowed for the while, without their values.
  if (own.begin != 0) attend(0, 1);
  if (own.size() >= kFewestPages)
    attend(std::max(own.end, pages.size() - kNewestPages), pages.size());
  Scratch scratch;
  const SoftmaxState borrowed = SoftmaxState::uncleared(scratch, state.rows, 0);
  std::copy_n(state.reference, state.rows, borrowed.reference);
  std::copy_n(state.sum, state.rows, borrowed.sum);
  std::fill(state.out, state.out_row(state.rows), 0.0F);

  if (own.begin == 0) attend(0, 1);
  attend(std::max<std::size_t>(own.begin, 1), own.end);

  for (int row = 0; row < state.rows; ++row) {
    if (borrowed.sum[row] == 0) continue;
    state.sum[row] -= borrowed.sum[row] * std::exp2(borrowed.reference[row] - state.reference[row]);
  }
}

}  // namespace tightkv::detail
