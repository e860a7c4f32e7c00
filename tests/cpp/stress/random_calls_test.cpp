// Random calls on a few related sequences of a random cache, against the model.
// TIGHTKV_STRESS_STEPS sets how many for each instruction set.
#include <gtest/gtest.h>

#include <cstdlib>
#include <functional>

#include "cache/splice.h"
#include "stress/model.h"

namespace tightkv::test {
namespace {

class Walk {
 public:
  explicit Walk(unsigned seed) : random_(seed), cache_(random_options(seed)) {}

  void step() {
    if (live_.empty()) live_.push_back(fresh());
    std::swap(live_.front(), live_[below(live_.size())]);
    const std::size_t bytes = cache_.stats().bytes;
    try {
      act(live_.front());
    } catch (const CacheFull&) {
      ASSERT_EQ(cache_.stats().bytes, bytes);
    }
    ASSERT_EQ(cache_.stats().sequences, live_.size());
    ASSERT_LE(cache_.stats().bytes, cache_.options().max_bytes.value_or(SIZE_MAX));
    if (live_.empty()) return;
    check(live_.front());
    const Subject& bystander = live_.back();
    ASSERT_EQ(contents(cache_, bystander.sequence), bystander.last_read);
  }

  void finish() {
    EXPECT_LT(std::sqrt(squared_error_ / std::max(attends_, 1)), 0.02);
    live_.clear();
    EXPECT_EQ(cache_.stats().bytes + cache_.stats().reserved_bytes, 0U);
  }

 private:
  struct Subject {
    Sequence sequence;
    Model model;
    std::vector<float> last_read{};
  };

  int below(std::size_t limit) { return static_cast<int>(random_() % limit); }

  template <class T>
  T one_of(std::initializer_list<T> choices) {
    return choices.begin()[below(choices.size())];
  }

  CacheOptions random_options(unsigned seed) {
    CacheOptions options{.dtype = one_of({DType::kFloat16, DType::kBFloat16, DType::kFloat32}),
                         .threads = 1 + below(2)};
    for (unsigned i = 0; i < 2; ++i) {
      LayerOptions layer{.kv_heads = 1 + below(2),
                         .head_dim = one_of({32, 40, 64}),
                         .value_dim = one_of({32, 48}),
                         .format = kFormatCases[(seed + i) % kFormatCases.size()].format,
                         .value_format = kFormatCases[below(kFormatCases.size())].format,
                         .recent = one_of({0, 8, 70}),
                         .sinks = one_of({0, 4}),
                         .rope = below(5) == 0
                                     ? Rope::none()
                                     : Rope{{1, 0.7, 0.3, 0.1, 0.01, 2, 0.5, 0.2}, below(2) == 0}};
      if (below(4) == 0) layer.window = one_of({1, 30, 100});
      options.layers.push_back(layer);
    }
    options.policy = Policy{.name = one_of({"echo", "far_echo", "keydiff", "knorm", "streaming",
                                            "snapkv", "tova", "h2o", "expected_attention"}),
                            .summaries = one_of({0, 0, 0, 5, 70})};
    if (below(4) == 0) options.budget = 80 + below(80);
    if (below(4) == 0) options.max_bytes = 150'000 + below(200'000);
    return options;
  }

  /// The model does not know them, and so cannot tell what attention gives or who survives.
  [[nodiscard]] int summaries() const { return cache_.options().policy->summaries; }

  Subject fresh() {
    const std::vector<LayerOptions>& layers = cache_.options().layers;
    Subject subject{cache_.sequence(), Model(layers.begin(), layers.end())};
    check(subject);
    return subject;
  }

  void act(Subject& subject) {
    const int roll = below(120);
    const int layer = below(2);
    if (roll >= 117) return read_range(subject, layer);
    if (roll >= 114) return turn_keys(subject, layer);
    if (roll >= 100) return remove(subject);
    if (roll < 50 && subject.model[layer].length < 500) return grow(subject, layer);
    if (roll < 64) return go_back(subject);
    if (roll < (summaries() != 0 ? 75 : 70)) return evict_by_policy(subject);
    if (roll < 75) return evict_by_scores(subject);
    if (roll < 80) return retain(subject, layer);
    if (roll < 87 && live_.size() < 4) {
      return live_.push_back({subject.sequence.fork(), subject.model, subject.last_read});
    }
    if (roll < 97) return save_and_load(subject);
    live_.erase(live_.begin());
    if (!live_.empty()) expect_unchanged(live_.front());
  }

  void check(Subject& subject) {
    for (int i = 0; i < 2; ++i) check_layer(subject.sequence, i, subject.model[i]);
    subject.last_read = contents(cache_, subject.sequence);
  }

  void expect_unchanged(const Subject& subject) {
    ASSERT_EQ(contents(cache_, subject.sequence), subject.last_read);
  }

  /// A layer that is behind often catches up exactly, which is when a budget acts.
  void grow(Subject& subject, int index) {
    ModelLayer& layer = subject.model[index];
    const auto behind = static_cast<int>(subject.model[1 - index].length - layer.length);
    const int tokens = behind > 0 && below(2) == 0 ? std::min(behind, 150)
                                                   : one_of({1, 1, 1 + below(9), 1 + below(140)});
    Step step(random_(), tokens, *layer.options, one_of({1, 3}));
    for (Array* array : {&step.k, &step.v}) {
      for (float& value : array->data) value = std::round(value * 32) / 32;
    }
    if (skewed_) skew(step);
    // A policy may need queries, so the first tokens come with some.
    if (layer.length != 0 && (tokens > 70 || below(4) == 0)) {
      subject.sequence.append(index, step.k.in(), step.v.in());
    } else {
      AttendOptions how{.causal = below(4) != 0};
      if (below(4) == 0) how.chunk = one_of({5, 64, 100});
      if (below(4) == 0) how.threads = 1 + below(2);
      const auto expected = expected_output(subject.sequence, *layer.options, step, index, how);
      check_output(step.attend(subject.sequence, index, how), expected);
    }
    layer.append(step);
    follow_budget(subject);
  }

  /// Moves the scale of some channels that RoPE leaves alone from the queries to the keys.
  static void skew(Step& step) {
    for (const auto& [array, factor] : {std::pair(&step.k, 4.0F), std::pair(&step.q, 0.25F)}) {
      for (std::size_t i = 0; i < array->data.size(); ++i) {
        if (i % array->dim / 8 == 2) array->data[i] *= factor;
      }
    }
  }

  void check_output(const std::vector<float>& output, const std::vector<double>& expected) {
    if (summaries() != 0) {
      ASSERT_TRUE(std::all_of(output.begin(), output.end(), [](float x) { return x * x < 100; }));
      return;
    }
    const double error = relative_error(output, expected);
    ASSERT_LT(error, 0.08);  // The 2% holds on average; one short query strays further.
    squared_error_ += error * error;
    ++attends_;
  }

  void go_back(Subject& subject) {
    const std::int64_t longest = std::max(subject.model[0].length, subject.model[1].length);
    const std::int64_t length =
        longest - below(std::min<std::int64_t>(longest, one_of({8, 200})) + 1);
    try {
      below(2) == 0 ? subject.sequence.truncate(length)
                    : subject.sequence.rollback(longest - length);
    } catch (const std::invalid_argument&) {
      ASSERT_TRUE(std::any_of(subject.model.begin(), subject.model.end(), [&](const auto& layer) {
        return layer.options->window && length < layer.greatest_length - 64;
      }));
      return expect_unchanged(subject);
    }
    for (ModelLayer& layer : subject.model) layer.truncate(length);
    follow_budget(subject);
  }

  /// Short or long, and often at the start, among the sinks.
  std::pair<std::int64_t, std::int64_t> range_within(std::int64_t length) {
    const std::int64_t start =
        below(std::min(length, one_of<std::int64_t>({6, length, length})) + 1);
    return {start, start + below(std::min(length - start, one_of<std::int64_t>({3, 20, 150})) + 1)};
  }

  void remove(Subject& subject) {
    const auto [start, stop] =
        range_within(std::max(subject.model[0].length, subject.model[1].length));
    const bool close_gap = below(3) != 0;
    subject.sequence.remove(start, stop, close_gap);
    for (ModelLayer& layer : subject.model) layer.remove(start, stop, close_gap);
  }

  void turn_keys(Subject& subject, int index) {
    const auto [start, stop] = range_within(subject.model[index].length);
    const std::int64_t by = below(2000) - 1000;
    subject.sequence =
        detail::with_keys_moved(subject.sequence, std::array{detail::MovedLayer{index}},
                                std::array{detail::KeyMove{start, stop, by}});
    subject.model[index].turn(start, stop, by);
  }

  /// It gives what `read` does, if every head holds the range, and refuses if one does not.
  void read_range(const Subject& subject, int index) {
    const LayerOptions& layer = *subject.model[index].options;
    if (layer.window) return;
    const auto [start, stop] = range_within(subject.model[index].length);
    Step expected(0, static_cast<int>(stop - start), layer);
    std::int64_t found = 0;
    for (int head = 0; head < layer.kv_heads; ++head) {
      const Tokens lane = subject.sequence.read(index, head);
      for (std::int64_t i = 0; i < std::ssize(lane.positions); ++i) {
        const std::int64_t row = lane.positions[i] - start;
        if (row < 0 || row >= stop - start) continue;
        std::copy_n(&lane.keys[i * expected.k.dim], expected.k.dim, expected.k.row(row, head));
        std::copy_n(&lane.values[i * expected.v.dim], expected.v.dim, expected.v.row(row, head));
        ++found;
      }
    }
    Step actual(1, static_cast<int>(stop - start), layer);
    const std::int64_t from = start;
    const auto read = [&] {
      subject.sequence.read_range(index, from, actual.k.out(), actual.v.out());
    };
    if (found != (stop - start) * layer.kv_heads) {
      ASSERT_THROW(read(), std::invalid_argument);
      return;
    }
    read();
    ASSERT_EQ(actual.k.data, expected.k.data);
    ASSERT_EQ(actual.v.data, expected.v.data);
  }

  /// Takes the policy's word for who survived. Returns the mean tokens held by a head.
  static double adopt_survivors(Subject& subject) {
    double held = 0;
    int heads = 0;
    for (int index = 0; index < 2; ++index) {
      ModelLayer& layer = subject.model[index];
      for (int head = 0; !layer.options->window && head < layer.options->kv_heads; ++head) {
        const auto count_staying = [&] {
          return std::count_if(layer.lanes[head].begin(), layer.lanes[head].end(),
                               [&](const ModelToken& token) { return layer.always_stays(token); });
        };
        const auto staying = count_staying();
        layer.retain(head, subject.sequence.read(index, head).positions);
        EXPECT_EQ(count_staying(), staying);
        held += static_cast<double>(layer.lanes[head].size());
        ++heads;
      }
    }
    return held / std::max(heads, 1);
  }

  void follow_budget(Subject& subject) {
    const std::int64_t budget = cache_.options().budget.value_or(0);
    if (budget == 0 || subject.model[0].length != subject.model[1].length) return;
    ASSERT_LE(adopt_survivors(subject), budget + 64);
  }

  static void may_lack_queries(const std::function<void()>& call) {
    try {
      call();
    } catch (const std::invalid_argument& error) {
      ASSERT_NE(std::string_view(error.what()).find("queries"), std::string_view::npos)
          << error.what();
    }
  }

  void evict_by_policy(Subject& subject) {
    const Share share = one_of({Share::kHead, Share::kLayer, Share::kModel, Share::kPyramid});
    const double keep = one_of({0.1, 0.5, 0.9});
    const double before = adopt_survivors(subject);
    const std::size_t bytes = cache_.stats().bytes;
    may_lack_queries([&] { subject.sequence.evict(keep, share); });
    ASSERT_GE(adopt_survivors(subject), keep * before - 1 - summaries());
    ASSERT_TRUE(live_.size() > 1 || cache_.stats().bytes <= bytes);
  }

  /// Here the model knows exactly who survives.
  void evict_by_scores(Subject& subject) {
    Model expected = subject.model;
    Scores scores(2);
    for (int index = 0; index < 2; ++index) {
      ModelLayer& layer = expected[index];
      for (int head = 0; !layer.options->window && head < layer.options->kv_heads; ++head) {
        std::vector<float>& lane_scores = scores[index].emplace_back();
        std::vector<std::pair<float, std::int64_t>> ranking;
        std::size_t staying = 0;
        for (const ModelToken& token : layer.lanes[head]) {
          lane_scores.push_back(static_cast<float>(below(20)));
          staying += layer.always_stays(token) ? 1 : 0;
          ranking.emplace_back(layer.always_stays(token) ? INFINITY : lane_scores.back(),
                               token.position);
        }
        std::sort(ranking.rbegin(), ranking.rend());
        ranking.resize(std::max(staying, (ranking.size() + 1) / 2));
        std::vector<std::int64_t> survivors(ranking.size());
        for (std::size_t i = 0; i < ranking.size(); ++i) survivors[i] = ranking[i].second;
        std::sort(survivors.begin(), survivors.end());
        layer.retain(head, survivors);
      }
    }
    subject.sequence.evict(0.5, scores, Share::kHead);
    subject.model = expected;
  }

  void retain(Subject& subject, int index) {
    const int head = below(subject.model[index].lanes.size());
    std::vector<std::int64_t> positions = subject.sequence.read(index, head).positions;
    const int odds = one_of({2, 10});
    std::erase_if(positions, [&](std::int64_t) { return below(odds) == 0; });
    if (positions.empty()) return;
    subject.sequence.retain(index, head, positions);
    subject.model[index].retain(head, positions);
  }

  void save_and_load(Subject& subject) {
    const std::vector<std::byte> snapshot = subject.sequence.to_bytes();
    subject.sequence = cache_.from_bytes(snapshot);
    ASSERT_EQ(subject.sequence.to_bytes(), snapshot);
    expect_unchanged(subject);
  }

  std::mt19937 random_;
  Cache cache_;
  bool skewed_ = below(3) == 0;
  std::vector<Subject> live_;
  double squared_error_ = 0;
  int attends_ = 0;
};

TEST(Stress, RandomCallsAgreeWithThePlainModel) {
  constexpr int kStepsPerCache = 150;
  const char* given = std::getenv("TIGHTKV_STRESS_STEPS");
  const long steps = given != nullptr ? std::stol(given) : 1500;
  const auto first_seed = static_cast<unsigned>(isa().size() * 1'000'000);
  for (unsigned seed = first_seed; seed < first_seed + steps / kStepsPerCache; ++seed) {
    Walk walk(seed);
    for (int step = 0; step < kStepsPerCache; ++step) {
      SCOPED_TRACE(testing::Message() << "seed " << seed << ", step " << step);
      ASSERT_NO_THROW(walk.step());
      if (HasFailure()) return;
    }
    walk.finish();
  }
}

}  // namespace
}  // namespace tightkv::test
