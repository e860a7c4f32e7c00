#include "eviction/summarize.h"

#include <cmath>

#include "eviction/clusters.h"
#include "eviction/norm.h"
#include "eviction/query_sample.h"
#include "eviction/tally.h"
#include "lanes/read.h"

namespace tightkv::detail {
namespace {

constexpr std::ptrdiff_t kPointsPerSummary = 64;  // So many tokens take part in finding a centre.
constexpr std::ptrdiff_t kOldCopies = 4;          // An old summary counts as so many points.
constexpr double kLeastWeight = 1e-30;
constexpr double kLargestOffset = 32;

/// How a lane's sample of queries sees keys. Without one, all draw alike, and distance is plain.
class Viewpoint {
 public:
  Viewpoint(const LayerRef& ref, const Lane& lane, Scratch& scratch)
      : ref_(ref),
        width_(ref.config.format.queries().width),
        queries_(sample_as_questions(ref, lane, scratch)),
        dim_(queries_.count == 0 ? width_ : round_up(queries_.count, kCapacityStep)),
        axes_(static_cast<std::size_t>(width_) * dim_),
        origin_(dim_),
        weights_(lane.held, 1.0F) {
    if (queries_.count != 0) {
      look_at(lane);
      return;
    }
    // Distances from one of the keys lose nothing to a large constant in them all.
    const PageView page(ref.config.format, lane.pages.back());
    auto* rows = scratch.take<float>(std::size_t{kPageTokens} * width_);
    decode_rows(ref, page, Decoded::kWholeKeys, rows);
    std::copy_n(rows + std::ptrdiff_t{page.start} * width_, width_, origin_.begin());
    for (std::size_t i = 0; i < origin_.size(); ++i) axes_[i * dim_ + i] = 1;
  }

  [[nodiscard]] int dim() const { return dim_; }

  /// Appends a point for each of `keys`, [count][width], to `points`.
  void project(const float* keys, std::size_t count, std::vector<float>& points) const {
    const std::size_t before = points.size();
    for (std::size_t i = 0; i < count; ++i) {
      for (const float coordinate : origin_) points.push_back(-coordinate);
    }
    ref_.runtime.kernels.multiply(keys, axes_.data(), static_cast<int>(count), width_, dim_,
                                  points.data() + before);
  }

  /// The attention that the sample gives the lane's token number `index`.
  [[nodiscard]] double weight_of_token(std::size_t index) const { return bounded(weights_[index]); }

  /// The same for any key, had it no offset.
  [[nodiscard]] double weight_of(std::span<const float> key) const {
    double weight = queries_.count == 0 ? 1 : 0;
    for (std::ptrdiff_t i = 0; i < queries_.count; ++i) {
      double logit = dot<float>(key, {queries_.data + i * width_, key.size()});
      if (queries_.softcap != 0) logit = queries_.softcap * std::tanh(logit / queries_.softcap);
      weight += std::exp2(logit - origin_[i]);
    }
    return bounded(weight);
  }

  /// Whatever overflowed on the way.
  static double bounded(double weight) {
    return weight > kLeastWeight ? std::min(weight, 1 / kLeastWeight) : kLeastWeight;
  }

 private:
  /// A point is then the logarithm of a key's weight, for each query.
  void look_at(const Lane& lane) {
    const Kernels& kernels = ref_.runtime.kernels;
    const LaneFormat& format = ref_.config.format;
    Scratch scratch;
    const SoftmaxState state = SoftmaxState::empty(scratch, queries_.count, format.values.width);
    kernels.attend(format, lane.pages, queries_, state);
    for (int i = 0; i < queries_.count; ++i) {
      origin_[i] = state.log_sum(i);
      for (std::ptrdiff_t channel = 0; channel < width_; ++channel) {
        axes_[channel * dim_ + i] = queries_.data[std::ptrdiff_t{i} * width_ + channel];
      }
    }
    auto* by_slot = scratch.zeros<float>(lane.pages.size() * kPageTokens);
    kernels.weigh(format, lane.pages, queries_, Reduction::kSum, by_slot);
    std::fill(weights_.begin(), weights_.end(), 0.0F);
    fold_page_weights(lane.pages, by_slot, Reduction::kSum, weights_.data());
  }

  const LayerRef& ref_;
  int width_;
  QueryRows queries_;
  int dim_;
  std::vector<float> axes_;    // [width][dim]
  std::vector<float> origin_;  // [dim]
  std::vector<float> weights_;
};

/// Tokens and old summaries that are to be summarized, a page's worth at a time.
struct Members {
  std::vector<float> keys;    // [count][query width]: whole keys.
  std::vector<float> values;  // [count][value width]
  std::vector<double> weights;
  std::vector<std::int32_t> positions;

  void clear() {
    keys.clear();
    values.clear();
    weights.clear();
    positions.clear();
  }
};

struct Group {
  void add(const Members& members, std::size_t index) {
    const double share = members.weights[index];
    const auto add_row = [&](const std::vector<float>& rows, std::vector<double>& sum) {
      sum.resize(rows.size() / members.weights.size());
      const float* row = &rows[index * sum.size()];
      for (std::size_t i = 0; i < sum.size(); ++i) sum[i] += share * row[i];
    };
    add_row(members.keys, key);
    add_row(members.values, value);
    weight += share;
    newest = std::max(newest, members.positions[index]);
  }

  [[nodiscard]] Summary summary(const LaneFormat& format, const Viewpoint& viewpoint) const {
    Summary made{newest, 0, {}, {}};
    for (const double sum : key) made.key.push_back(static_cast<float>(sum / weight));
    for (const double sum : value) made.value.push_back(static_cast<float>(sum / weight));
    made.offset = static_cast<float>(
        std::clamp(std::log2(weight / viewpoint.weight_of(made.key)), 0.0, kLargestOffset));
    if (format.latent) made.key.resize(format.keys.dim);
    made.key.resize(format.keys.width);
    return made;
  }

  std::vector<double> key;  // Weighted sums.
  std::vector<double> value;
  double weight = 0;
  std::int32_t newest = 0;
};

class Summarizer {
 public:
  Summarizer(const LayerRef& ref, const Lane& lane, std::span<const std::uint8_t> keep,
             Scratch& scratch)
      : ref_(ref), lane_(lane), keep_(keep), viewpoint_(ref, lane, scratch) {
    for (const Summary& summary : read_summaries(ref, lane)) {
      std::vector<float> key(ref.config.format.queries().width);
      join_whole_key(ref.config.format, summary.key.data(), summary.value.data(), key.data());
      old_.keys.insert(old_.keys.end(), key.begin(), key.end());
      old_.values.insert(old_.values.end(), summary.value.begin(), summary.value.end());
      old_.weights.push_back(
          Viewpoint::bounded(viewpoint_.weight_of(key) * std::exp2(summary.offset)));
      old_.positions.push_back(summary.position);
    }
  }

  [[nodiscard]] std::vector<Summary> run(int most) const {
    const Clusters clusters = find_clusters(most);
    std::vector<Group> groups(clusters.count());
    std::vector<float> points;
    std::vector<int> nearest;
    const auto add = [&](const Members& members) {
      points.clear();
      nearest.resize(members.weights.size());
      viewpoint_.project(members.keys.data(), nearest.size(), points);
      clusters.assign(points.data(), nearest);
      for (std::size_t i = 0; i < nearest.size(); ++i) groups[nearest[i]].add(members, i);
    };
    add(old_);
    for_each_evicted(1, true, add);

    std::vector<Summary> summaries;
    for (const Group& group : groups) {
      if (group.weight != 0) summaries.push_back(group.summary(ref_.config.format, viewpoint_));
    }
    std::sort(summaries.begin(), summaries.end(),
              [](const Summary& a, const Summary& b) { return a.position < b.position; });
    return summaries;
  }

 private:
  /// A point counts by the root of its weight: faint tokens are many, and another query may want
  /// one.
  [[nodiscard]] Clusters find_clusters(int most) const {
    const std::ptrdiff_t evicted = std::count(keep_.begin(), keep_.end(), 0);
    const std::ptrdiff_t stride = evicted / (kPointsPerSummary * most) + 1;
    std::vector<float> points;
    std::vector<double> weights;
    const auto add = [&](const Members& members, std::ptrdiff_t copies) {
      viewpoint_.project(members.keys.data(), members.weights.size(), points);
      for (const double weight : members.weights) {
        weights.push_back(static_cast<double>(copies) * std::sqrt(weight));
      }
    };
    add(old_, kOldCopies);
    for_each_evicted(stride, false, [&](const Members& members) { add(members, stride); });
    return {ref_.runtime.kernels, points, weights, most};
  }

  /// Visits one in every `stride`.
  template <class Visit>
  void for_each_evicted(std::ptrdiff_t stride, bool with_values, const Visit& visit) const {
    const LaneFormat& format = ref_.config.format;
    Scratch scratch;
    auto* rows = scratch.take<float>(std::size_t{kPageTokens} *
                                     std::max(format.queries().width, format.values.width));
    Members members;
    std::vector<int> slots;
    std::size_t index = 0;
    std::ptrdiff_t evicted = 0;
    for (const Page& entry : lane_.pages) {
      const PageView page(format, entry);
      members.clear();
      slots.clear();
      for (int slot = page.start; slot < page.stop(); ++slot, ++index) {
        if (keep_[index] != 0 || evicted++ % stride != 0) continue;
        slots.push_back(slot);
        members.weights.push_back(viewpoint_.weight_of_token(index));
        members.positions.push_back(page.position(slot));
      }
      if (slots.empty()) continue;
      const auto gather = [&](Decoded what, std::vector<float>& to) {
        const std::ptrdiff_t width = shape_of(format, what).width;
        decode_rows(ref_, page, what, rows);
        for (const int slot : slots)
          to.insert(to.end(), rows + slot * width, rows + (slot + 1) * width);
      };
      gather(Decoded::kWholeKeys, members.keys);
      if (with_values) gather(Decoded::kValues, members.values);
      visit(members);
    }
  }

  const LayerRef& ref_;
  const Lane& lane_;
  std::span<const std::uint8_t> keep_;
  Viewpoint viewpoint_;
  Members old_;
};

}  // namespace

std::vector<Summary> summarize(const LayerRef& ref, const Lane& lane,
                               std::span<const std::uint8_t> keep, int most) {
  if (most == 0 || lane.pages.empty()) return {};
  Scratch scratch;
  return Summarizer(ref, lane, keep, scratch).run(most);
}

}  // namespace tightkv::detail
