// Far echo: echo's scores, and a second kind that misses other tokens. A key scores the larger.
//
// For the second, each query is turned to `far` positions past its chunk, as a question about a
// long-past passage is. It chooses among the chunk's keys alone, against what it finds where it
// really stands: the sinks and the last few tokens. Echo's own choice is among the newest `reach`
// tokens held, so the time is linear in the length.
#include "eviction/recent_queries.h"
#include "eviction/tally.h"
#include "lanes/filing.h"
#include "lanes/gather.h"
#include "lanes/read.h"

namespace tightkv::detail::far_echo {
namespace {

// A head that copies asks for a token with the query before it, so a chunk's first keys need the
// queries of the last tokens before the chunk.
constexpr int kTokensBefore = 2;
constexpr int kNearTokens = 32;

// Of the length. In a short text, more fresh tokens would crowd out the rest.
constexpr float kMostFreshShare = 1.0F / 32;

struct Distances {
  int ahead;
  int far;
  int chunk;
  int reach;
};

/// Some of one head's queries, which all score the chunk that ends at `end`.
class Asking {
 public:
  Asking(const LayerRef& ref, int head, const LoadedQueries& queries, std::int64_t end)
      : ref_(ref),
        lane_(ref.layer.lanes[head]),
        queries_(queries),
        end_(end),
        sink_pages_(pages_before(lane_, ref.config.sinks)),
        end_page_(pages_before(lane_, end)) {}

  /// On entry, each query's `newest` is its position. `weights` start at `first_page`.
  void weigh(const Distances& distances, std::size_t first_page, float* weights) const {
    Scratch scratch;
    const float* rivals = near_log_sums(scratch);
    for (int row = 0, rows = 0; row < queries_.count; row += rows) {
      const std::int64_t position = queries_.newest[row];
      const std::int32_t* rest = queries_.newest + row;
      rows =
          static_cast<int>(std::upper_bound(rest, rest + (queries_.count - row), position) - rest);
      turn(end_ + distances.ahead - position, row, rows);
    }
    see(0);
    weigh_with_sinks(distances.reach, first_page, weights);

    turn(distances.far - distances.ahead, 0, queries_.count);
    const std::int64_t start = std::max(end_ - distances.chunk, ref_.config.sinks);
    see(start);
    QueryRows rows = queries_.for_kernels(ref_.config.rotary());
    rows.rivals = rivals;
    const std::size_t first = std::min(page_reaching(lane_, start), end_page_);
    weigh_pages(ref_, pages(first, end_page_), rows, Reduction::kMax,
                weights + (first - first_page) * kPageTokens);
  }

 private:
  [[nodiscard]] std::span<const Page> pages(std::size_t begin, std::size_t end) const {
    return std::span(lane_.pages).subspan(begin, end - begin);
  }

  void turn(std::int64_t by, int row, int rows) const {
    const Rope* rope = ref_.config.rotary();
    if (rope != nullptr)
      ref_.runtime.kernels.turn(*rope, by, queries_.row(row), rows, queries_.width);
  }

  void see(std::int64_t oldest) const {
    for (int row = 0; row < queries_.count; ++row) queries_.set_sight(row, {oldest, end_ - 1});
  }

  /// For each query where it stands, the logarithm of its sum over the sinks and the last tokens.
  const float* near_log_sums(Scratch& scratch) const {
    const LaneFormat& format = ref_.config.format;
    const QueryRows rows = queries_.for_kernels(ref_.config.rotary());
    const SoftmaxState state = SoftmaxState::empty(scratch, rows.count, format.values.width);
    std::fill_n(queries_.oldest, rows.count, 0);
    ref_.runtime.kernels.attend(
        format, fetched(ref_.runtime.pool, format, pages(0, sink_pages_), scratch), rows, state);
    for (int row = 0; row < rows.count; ++row)
      queries_.oldest[row] = rows.newest[row] - kNearTokens + 1;
    const std::size_t first = std::max(page_reaching(lane_, rows.oldest[0]), sink_pages_);
    const std::size_t end = pages_before(lane_, std::int64_t{rows.newest[rows.count - 1]} + 1);
    ref_.runtime.kernels.attend(
        format, fetched(ref_.runtime.pool, format, pages(first, std::max(first, end)), scratch),
        rows, state);
    auto* log_sums = scratch.take<float>(rows.count);
    for (int row = 0; row < rows.count; ++row) log_sums[row] = state.log_sum(row);
    return log_sums;
  }

  /// Over the sinks, which are not scored, and the pages of about `reach` tokens before the end.
  void weigh_with_sinks(int reach, std::size_t first_page, float* weights) const {
    const std::size_t sinks = std::min(sink_pages_, end_page_);
    const std::size_t count =
        std::min<std::size_t>(ceil_div(reach, kPageTokens), end_page_ - sinks);
    const std::size_t first = end_page_ - count;
    Scratch scratch;
    const std::span<Page> seen = scratch.span<Page>(sinks + count);
    std::copy_n(lane_.pages.data() + first, count,
                std::copy_n(lane_.pages.begin(), sinks, seen.begin()));
    auto* own = scratch.zeros<float>(seen.size() * kPageTokens);
    float* scored = own + sinks * kPageTokens;
    std::copy_n(weights + (first - first_page) * kPageTokens, count * kPageTokens, scored);
    weigh_pages(ref_, seen, queries_.for_kernels(ref_.config.rotary()), Reduction::kMax, own);
    std::copy_n(scored, count * kPageTokens, weights + (first - first_page) * kPageTokens);
  }

  const LayerRef& ref_;
  const Lane& lane_;
  const LoadedQueries& queries_;
  std::int64_t end_;
  std::size_t sink_pages_;
  std::size_t end_page_;
};

class FarEcho final : public RecentQueryScorer {
 public:
  explicit FarEcho(Parameters& parameters)
      : RecentQueryScorer(kTokensBefore),
        distances_{parameters.whole("ahead", 128, 0, 1 << 24),
                   parameters.whole("far", 2048, 0, 1 << 24),
                   parameters.whole("chunk", 512, 1, 1 << 24),
                   parameters.whole("reach", 2048, 1, 1 << 24)},
        fresh_(parameters.whole("fresh", 128, 0, 1 << 24)),
        coarse_(parameters.none_given()) {}

  void observe(const LayerRef& /*ref*/, const Queries& /*queries*/) const override {}

  void observe_once_sealed(const LayerRef& ref, const Queries& queries) const override {
    for (std::int64_t first = 0; first < queries.tokens(); first += distances_.chunk) {
      const std::int64_t count = std::min<std::int64_t>(distances_.chunk, queries.tokens() - first);
      const std::int64_t before = std::min<std::int64_t>(first, kTokensBefore);
      Queries chunk = queries;
      chunk.tensor = slice_of(queries.tensor, first - before, before + count);
      chunk.length -= queries.tokens() - first - count;
      chunk.mask = {};
      const auto weigh = [&](int head, std::int64_t first_row, int rows, std::size_t first_page,
                             float* weights) {
        Scratch scratch;
        const LoadedQueries own(ref.runtime.kernels, chunk, head, first_row, rows, scratch);
        const bool starts_call = first == 0 && first_row == 0;
        const LoadedQueries all = starts_call ? after_remembered(ref, head, own, scratch) : own;
        Asking(ref, head, all, chunk.length).weigh(distances_, first_page, weights);
      };
      tally_rows(ref, queries, chunk.rows(),
                 {.reduction = Reduction::kMax,
                  .pages = most_pages_weighed(ref, chunk.length),
                  .coarse = coarse_},
                 std::cref(weigh));
    }
    remember_queries(ref, queries, kTokensBefore, 0);
  }

  [[nodiscard]] bool valid_memory(const LayerConfig& config, const Lane& lane) const override {
    return valid_queries(config.format, lane);
  }

  /// What comes next looks most at the newest tokens, so those younger than `fresh` get a lift.
  [[nodiscard]] LayerScores score(const LayerRef& ref) const override {
    const float fresh = std::min(static_cast<float>(fresh_),
                                 kMostFreshShare * static_cast<float>(ref.layer.length));
    return score_each_lane(ref, [&](const Lane& lane, std::span<float> scores) {
      read_tally(lane, scores);
      const std::vector<std::int32_t> positions = positions_of(ref.config, lane);
      for (std::size_t i = 0; i < scores.size(); ++i) {
        const float youth = fresh / static_cast<float>(ref.layer.length - positions[i]);
        scores[i] *= 1 + youth * youth;
      }
    });
  }

 private:
  /// By the chunk that ends at `end`, counted from the end of a lane.
  [[nodiscard]] std::size_t most_pages_weighed(const LayerRef& ref, std::int64_t end) const {
    const std::size_t reach = ceil_div(distances_.reach, kPageTokens);
    const std::int64_t start = std::max(end - distances_.chunk, ref.config.sinks);
    std::size_t most = 0;
    for (const Lane& lane : ref.layer.lanes) {
      most = std::max({most, lane.pages.size() - pages_before(lane, end) + reach,
                       lane.pages.size() - page_reaching(lane, start)});
    }
    return most;
  }

  /// The queries remembered from the call before, and then `own`.
  static LoadedQueries after_remembered(const LayerRef& ref, int head, const LoadedQueries& own,
                                        Scratch& scratch) {
    const auto [queries, positions] =
        recent_queries(ref.config.format, ref.layer.lanes[head], kTokensBefore);
    if (positions.empty() || positions.back() >= own.newest[0]) return own;
    const auto rows = static_cast<int>(queries.rows());
    const LoadedQueries earlier(ref.runtime.kernels, queries, 0, 0, rows, scratch);
    LoadedQueries all = own;
    all.count += rows;
    all.data = scratch.take<float>(static_cast<std::size_t>(all.count) * all.width);
    all.oldest = scratch.take<std::int32_t>(all.count);
    all.newest = scratch.take<std::int32_t>(all.count);
    std::copy(own.data, own.row(own.count), std::copy(earlier.data, earlier.row(rows), all.data));
    for (int row = 0; row < rows; ++row) all.newest[row] = positions[row / queries.group];
    std::copy_n(own.newest, own.count, all.newest + rows);
    return all;
  }

  Distances distances_;
  int fresh_;
  bool coarse_;  // The default is in every cache, where its bytes count most.
};

}  // namespace

extern const PolicyInfo kInfo{.name = "far_echo",
                              .share = Share::kModel,
                              .needs_queries = true,
                              .needs_rope = false,
                              .totals = Totals::kTally,
                              .make = make_scorer<FarEcho>};

}  // namespace tightkv::detail::far_echo
