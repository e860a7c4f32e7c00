// From the weights that a full pass has noted, to the pages that the next steps read.
#include <bit>
#include <cmath>
#include <functional>

#include "lanes/working_set_block.h"

namespace tightkv::detail {
namespace {

constexpr float kFading = 1.0F / 16;  // What a score loses with each later token that is noted.
constexpr float kNextPage =
    1;  // What it loses as it passes to the next page, where a copy goes on.
constexpr double kOwnShare = 0.5;     // Of `working_set`, for each lane. They compete for the rest.
constexpr double kFewestPlaces = 24;  // What an answer needs does not shrink with the context.

/// To within 7%, for `x` up to 0.
float rough_exp2(float x) {
  return std::bit_cast<float>(static_cast<std::int32_t>((std::max(x, -100.0F) + 127) * 0x1p23F));
}

/// Turns each row's weights into scores.
void normalize(const PageWeights& weights, std::size_t pages) {
  Scratch scratch;
  const std::span<float> tops = scratch.span<float>(weights.stride);
  auto* const sums = scratch.zeros<float>(tops.size());
  const auto for_each_weight = [&](auto&& visit) {
    for (std::size_t page = 0; page < pages; ++page) {
      for (std::size_t row = 0; row < tops.size(); ++row)
        visit(row, weights.data[page * tops.size() + row]);
    }
  };
  std::fill(tops.begin(), tops.end(), kNoScore);
  for_each_weight([&](std::size_t row, float& weight) {
    weight = weight > kNoScore ? std::min(weight, -kNoScore) : kNoScore;  // Even if it is NaN.
    tops[row] = std::max(tops[row], weight);
  });
  for_each_weight(
      [&](std::size_t row, float weight) { sums[row] += rough_exp2(weight - tops[row]); });
  for (std::size_t row = 0; row < tops.size(); ++row) tops[row] += std::log2(sums[row]);
  for_each_weight([&](std::size_t row, float& weight) { weight -= tops[row]; });
}

/// What a full pass, and those before it, say of a lane's pages.
struct PageScores {
  PageScores(const Lane& lane, const PageWeights& weights, std::size_t group, const PageRange& far,
             Scratch& scratch)
      : noted(weights.stride / static_cast<std::int64_t>(group)),
        scores(scratch.span<float>(lane.pages.size())),
        peaks(scratch.span<float>(group)) {
    std::fill(scores.begin(), scores.end(), kNoScore);
    std::fill(peaks.begin(), peaks.end(), kNoScore);
    if (lane.attachments[kWorkingSet] != nullptr && noted < kMostNoted) {
      const WorkingSet old(lane.attachments[kWorkingSet]);
      fade(old.scores, scores);
      fade(old.peaks, peaks);
      noted += old.header.noted;
    }
    normalize(weights, scores.size());
    const float* weight = weights.data;
    for (std::size_t page = 0; page < scores.size(); ++page) {
      for (const float* end = weight + weights.stride; weight != end;) {
        for (float& peak : peaks) {
          if (page >= far.begin && page < far.end) peak = std::max(peak, *weight);
          scores[page] = std::max(scores[page], *weight++);
        }
      }
    }
  }

  void fade(std::span<const float> old, std::span<float> to) const {
    for (std::size_t i = 0; i < std::min(old.size(), to.size()); ++i)
      to[i] = old[i] - kFading * static_cast<float>(noted);
  }

  std::int64_t noted;
  std::span<float> scores;
  std::span<float> peaks;
};

struct Candidate {
  float score;
  std::uint32_t index;

  bool operator>(const Candidate& other) const {
    return score != other.score ? score > other.score : index > other.index;
  }
};

/// Puts the best first, in any order.
void select_best(std::span<Candidate> candidates, std::size_t count) {
  const auto nth = candidates.begin() + static_cast<std::ptrdiff_t>(count);
  std::nth_element(candidates.begin(), nth, candidates.end(), std::greater{});
}

/// Each page's mean score in the sequence's other lanes. One head finds a fact, and others read it
/// later in the answer, though they gave it no weight while the question was asked.
std::span<float> scores_elsewhere(const LayerRef& ref, std::span<const Layer> layers,
                                  const Lane& own, Scratch& scratch) {
  const std::span<float> means(scratch.zeros<float>(own.pages.size()), own.pages.size());
  float lanes = 1;
  for (const Layer& layer : layers) {
    for (const Lane& lane : layer.lanes) {
      if (&lane == &own || lane.attachments[kWorkingSet] == nullptr) continue;
      const WorkingSet set(lane.attachments[kWorkingSet]);
      const std::int64_t age = std::max<std::int64_t>(ref.layer.length - set.header.chosen_at, 0);
      for (const auto [index, first] : set.chosen) {
        if (index < means.size() && own.pages[index].first == first)
          means[index] += rough_exp2(set.scores[index] - kFading * static_cast<float>(age));
      }
      ++lanes;
    }
  }
  for (float& mean : means) mean = mean > 0 ? std::log2(mean / lanes) : kNoScore;
  return means;
}

/// `all` are the bids of the sequence's lanes, and follow this one's.
void choose_working_set(const LayerRef& ref, std::span<const Layer> layers, const Queries& queries,
                        int head, const PageWeights& weights, Bids& all) {
  Lane& lane = ref.layer.lanes[head];
  const std::size_t newest = page_reaching(lane, ref.layer.length - kNewestTokens);
  const std::size_t oldest = std::max<std::size_t>(pages_before(lane, ref.config.sinks + 1), 1);
  const PageRange far{std::min(oldest, newest), newest};  // Those on either side are always read.
  Scratch scratch;
  const PageScores found(lane, weights, queries.group, far, scratch);
  const std::span<Candidate> candidates = scratch.span<Candidate>(far.size());
  const std::span<float> scores = scores_elsewhere(ref, layers, lane, scratch);
  for (std::size_t page = far.begin; page < far.end; ++page) {
    scores[page] = std::max(scores[page], found.scores[page]);
    const float passed_on = page != far.begin ? scores[page - 1] - kNextPage : kNoScore;
    candidates[page - far.begin] = {std::max(scores[page], passed_on),
                                    static_cast<std::uint32_t>(page)};
  }

  const auto most = static_cast<double>(far.size());
  const double places =
      std::min(std::max(std::ceil(ref.config.working_set * most), kFewestPlaces), most);
  const auto own = static_cast<std::size_t>(std::ceil(kOwnShare * places));
  select_best(candidates, own);
  const std::span<Candidate> others = candidates.subspan(own);
  Bids bids{{}, static_cast<float>(places) - static_cast<float>(own)};
  const float log_pages = std::log2(static_cast<float>(lane.pages.size()));
  for (const Candidate& other : others) ++bids.pages[Bids::step_of(other.score, log_pages)];
  if (std::byte* old = lane.attachments[kWorkingSet]) all.add(WorkingSet(old).header.bids, -1);
  all.add(bids, 1);
  const auto won = std::min<std::size_t>(std::lround(bids.won_among(all)), others.size());
  select_best(others, won);

  const WorkingSetHeader header{ref.layer.length,    std::min(found.noted, kFewestNoted),
                                found.scores.size(), far.begin + own + won,
                                found.peaks.size(),  bids};
  Pool::NewBlock block =
      ref.runtime.pool.allocate(WorkingSet::bytes(header, ref.config.format.queries().width));
  new (block.get()) WorkingSetHeader(header);
  const WorkingSet set(block.get());
  std::copy(found.scores.begin(), found.scores.end(), set.scores.begin());
  std::copy(found.peaks.begin(), found.peaks.end(), set.peaks.begin());
  load_last_queries(ref, queries, head, set.queries);
  for (std::uint32_t i = 0; i < header.chosen; ++i) {
    const std::uint32_t index = i < far.begin ? i : candidates[i - far.begin].index;
    set.chosen[i] = {index, lane.pages[index].first};
  }
  std::sort(set.chosen.begin(), set.chosen.end(),
            [](ChosenPage a, ChosenPage b) { return a.index < b.index; });
  lane.attach(ref.runtime.pool, kWorkingSet, std::move(block));
}

}  // namespace

void choose_working_sets(const LayerRef& ref, std::span<const Layer> layers, const Queries& queries,
                         std::span<const LanePass> passes) {
  const auto has_weights = [](const LanePass& pass) { return pass.weights.data != nullptr; };
  if (std::none_of(passes.begin(), passes.end(), has_weights)) return;
  Bids all{};
  for (const Layer& layer : layers) {
    for (const Lane& lane : layer.lanes) {
      if (std::byte* set = lane.attachments[kWorkingSet]) all.add(WorkingSet(set).header.bids, 1);
    }
  }
  for (int head = 0; head < ref.config.heads; ++head) {
    if (has_weights(passes[head]))
      choose_working_set(ref, layers, queries, head, passes[head].weights, all);
  }
}

}  // namespace tightkv::detail
