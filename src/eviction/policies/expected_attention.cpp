// Expected attention (Devoto et al. 2025). Queries, with their RoPE taken off, are modelled as one
// Gaussian per query head. A token scores the attention that it can expect from that Gaussian over
// the next `ahead` positions, plus `epsilon`, times the norm of its value. Sinks score infinity,
// and their queries are left out.
#include <array>
#include <cstddef>
#include <cstring>
#include <limits>

#include "eviction/norm.h"
#include "eviction/policy.h"
#include "lanes/read.h"
#include "lanes/rope.h"

namespace tightkv::detail::expected_attention {
namespace {

/// The start of a lane's kPolicyMemory. For each query head there follow the mean, [width], and the
/// sum of outer products about it, [width][width], of the scaled queries.
struct alignas(64) Header {
  std::int64_t samples;
  std::int64_t group;
  std::array<std::byte, 48> zeros;
};

static_assert(sizeof(Header) == 64 && offsetof(Header, samples) == 0 &&
                  offsetof(Header, group) == 8,
              "snapshots hold these bytes; keep anything more in a new attachment");

std::size_t floats_per_head(std::size_t width) { return width + width * width; }

std::size_t memory_bytes(std::size_t group, std::size_t width) {
  return sizeof(Header) + sizeof(float) * group * floats_per_head(width);
}

/// Merges `count` rows into a mean and a scatter matrix (Chan et al. 1979), which, unlike raw
/// moments, lose nothing to a large mean. `rows` has room for one more, and is overwritten.
void merge_sample(const Kernels& kernels, float* rows, std::size_t count, std::size_t width,
                  double samples_before, float* mean) {
  const double share = static_cast<double>(count) / (samples_before + static_cast<double>(count));
  Scratch scratch;
  auto* transposed = scratch.take<float>(width * (count + 1));
  for (std::size_t channel = 0; channel < width; ++channel) {
    double own_mean = 0;
    for (std::size_t i = 0; i < count; ++i) own_mean += rows[i * width + channel];
    own_mean /= static_cast<double>(count);
    for (std::size_t i = 0; i < count; ++i)
      rows[i * width + channel] -= static_cast<float>(own_mean);
    const double shift = own_mean - mean[channel];
    rows[count * width + channel] = static_cast<float>(shift * std::sqrt(samples_before * share));
    mean[channel] += static_cast<float>(shift * share);
    for (std::size_t i = 0; i <= count; ++i) {
      transposed[channel * (count + 1) + i] = rows[i * width + channel];
    }
  }
  const auto size = static_cast<int>(width);
  kernels.multiply(transposed, rows, size, static_cast<int>(count + 1), size, mean + width);
}

/// The transpose of the mean rotation over `count` positions from `first`.
Turn mean_turn_back(const Rope& rope, std::int64_t first, int count, Scratch& scratch) {
  const Turn turn = Turn::by(rope, -(static_cast<double>(first) + (count - 1) / 2.0), scratch);
  for (std::size_t i = 0; i < rope.inv_freq.size(); ++i) {
    const double half_angle = rope.inv_freq[i] / 2;
    const double sine = std::sin(half_angle);
    const double length = sine == 0 ? 1 : std::sin(count * half_angle) / (count * sine);
    turn.cosines[i] *= static_cast<float>(length);
    turn.sines[i] *= static_cast<float>(length);
  }
  return turn;
}

class ExpectedAttention final : public Scorer {
 public:
  explicit ExpectedAttention(Parameters& parameters)
      : ahead_(parameters.whole("ahead", 512, 1, 1 << 24)),
        epsilon_(parameters.real("epsilon", 0.01, 0, 1)),
        first_epsilon_(parameters.given("epsilon") ? epsilon_ : 0) {}

  void observe(const LayerRef& ref, const Queries& queries) const override {
    constexpr std::int64_t kBatch = 256;
    const std::int64_t start = ref.layer.length - queries.tokens();
    std::int64_t token = std::clamp<std::int64_t>(ref.config.sinks - start, 0, queries.tokens());
    do {
      Scratch scratch;
      const auto turns = scratch.span<Turn>(std::min(kBatch, queries.tokens() - token));
      for (std::int64_t i = 0; i < std::ssize(turns); ++i) {
        turns[i] = Turn::by(*ref.config.rope, -static_cast<double>(start + token + i), scratch);
      }
      ref.runtime.executor.run(ref.config.heads, [&](std::size_t head) {
        add_queries(ref, queries, static_cast<int>(head), token, turns);
      });
      token += kBatch;
    } while (token < queries.tokens());
  }

  [[nodiscard]] bool valid_memory(const LayerConfig& config, const Lane& lane) const override {
    constexpr std::int64_t kMostSamples = std::int64_t{1} << 62;
    std::byte* block = lane.attachments[kPolicyMemory];
    if (lane.attachments[kTally] != nullptr) return false;
    if (block == nullptr) return true;
    if (Pool::size_of(block) < sizeof(Header)) return false;
    const Header& header = *lane.attachment<Header>(kPolicyMemory);
    return header.samples >= 0 && header.samples <= kMostSamples && header.group >= 1 &&
           header.group <= std::numeric_limits<int>::max() &&
           Pool::size_of(block) == memory_bytes(header.group, config.format.queries().width);
  }

  [[nodiscard]] LayerScores score(const LayerRef& ref) const override {
    const double epsilon = ref.layer.new_defaults ? epsilon_ : first_epsilon_;
    return score_each_lane(ref, [&](const Lane& lane, std::span<float> scores) {
      const std::vector<std::int32_t> positions = positions_of(ref.config, lane);
      const std::size_t sinks =
          std::lower_bound(positions.begin(), positions.end(), ref.config.sinks) -
          positions.begin();
      const std::vector<double> attention = expected_attention(ref, lane, sinks);
      for_each_token(ref, lane, Decoded::kValues, [&](std::span<const float> value, std::size_t i) {
        scores[i] = i < sinks ? std::numeric_limits<float>::infinity()
                              : static_cast<float>((attention[i] + epsilon) * norm(value));
      });
    });
  }

 private:
  static void add_queries(const LayerRef& ref, const Queries& queries, int head,
                          std::int64_t first_token, std::span<const Turn> turns) {
    Lane& lane = ref.layer.lanes[head];
    const std::size_t width = ref.config.format.queries().width;
    const std::size_t bytes = memory_bytes(queries.group, width);
    Pool::NewBlock block = ref.runtime.pool.allocate_zeroed(bytes);
    const auto* old = lane.attachment<Header>(kPolicyMemory);
    if (old != nullptr && old->group == queries.group) std::memcpy(block.get(), old, bytes);
    auto* header = reinterpret_cast<Header*>(block.get());

    Scratch scratch;
    auto* rows = scratch.take<float>((turns.size() + 1) * width);
    for (int member = 0; member < queries.group && !turns.empty(); ++member) {
      for (std::int64_t i = 0; i < std::ssize(turns); ++i) {
        const std::span<float> row(rows + i * width, width);
        queries.load(ref.runtime.kernels, head, (first_token + i) * queries.group + member,
                     row.data());
        for (float& value : row) value *= queries.scale;
        turns[i].apply(row.data());
      }
      merge_sample(ref.runtime.kernels, rows, turns.size(), width,
                   static_cast<double>(header->samples),
                   reinterpret_cast<float*>(header + 1) + member * floats_per_head(width));
    }
    header->samples += std::ssize(turns);
    header->group = queries.group;
    lane.attach(ref.runtime.pool, kPolicyMemory, std::move(block));
  }

  /// log E[exp(q . k)], as [query head][token held].
  [[nodiscard]] std::vector<double> log_expectations(const LayerRef& ref, const Lane& lane) const {
    const Header& header = *lane.attachment<Header>(kPolicyMemory);
    const int columns = ref.config.format.queries().width;
    const auto width = static_cast<std::size_t>(columns);
    const double half_share = 0.5 / static_cast<double>(std::max<std::int64_t>(header.samples, 1));
    Scratch scratch;
    const Turn turn = mean_turn_back(*ref.config.rope, ref.layer.length, ahead_, scratch);
    auto* keys = scratch.take<float>(kPageTokens * width);
    auto* spread = scratch.take<float>(kPageTokens * width);
    std::vector<double> logits(header.group * lane.held);
    for_each_decoded(
        ref, lane, Decoded::kWholeKeys, [&](const float* rows, int count, std::size_t index) {
          std::copy_n(rows, count * width, keys);
          for (int i = 0; i < count; ++i) turn.apply(keys + i * width);
          const auto* mean = reinterpret_cast<const float*>(&header + 1);
          for (std::int64_t member = 0; member < header.group; ++member) {
            std::fill_n(spread, count * width, 0.0F);
            ref.runtime.kernels.multiply(keys, mean + width, count, columns, columns, spread);
            for (int i = 0; i < count; ++i) {
              const std::span<const float> key(keys + i * width, width);
              logits[member * lane.held + index + i] =
                  dot<float>(key, {mean, width}) +
                  half_share * dot<float>(key, {spread + i * width, width});
            }
            mean += floats_per_head(width);
          }
        });
    return logits;
  }

  /// The mean over the query heads of the softmax over the tokens after the sinks.
  [[nodiscard]] std::vector<double> expected_attention(const LayerRef& ref, const Lane& lane,
                                                       std::size_t sinks) const {
    std::vector<double> attention(lane.held);
    if (sinks == attention.size()) return attention;
    std::vector<double> logits = log_expectations(ref, lane);
    const std::size_t group = logits.size() / attention.size();
    for (std::size_t member = 0; member < group; ++member) {
      const auto row =
          std::span(logits).subspan(member * attention.size(), attention.size()).subspan(sinks);
      const double top = *std::max_element(row.begin(), row.end());
      double sum = 0;
      for (double& logit : row) sum += logit = std::exp(logit - top);
      for (std::size_t i = 0; i < row.size(); ++i) {
        attention[sinks + i] += row[i] / (sum * static_cast<double>(group));
      }
    }
    return attention;
  }

  int ahead_;
  double epsilon_;
  double first_epsilon_;  // For a sequence that release 0.1.0 saved.
};

}  // namespace

extern const PolicyInfo kInfo{.name = "expected_attention",
                              .share = Share::kLayer,
                              .needs_queries = true,
                              .needs_rope = true,
                              .totals = Totals::kMemory,
                              .make = make_scorer<ExpectedAttention>};

}  // namespace tightkv::detail::expected_attention
