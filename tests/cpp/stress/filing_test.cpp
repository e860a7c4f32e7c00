// A cache whose pages leave memory must hold what one without a file holds, whatever is done to it.
#include <gtest/gtest.h>

#include <functional>
#include <thread>

#include "allocation_hooks.h"
#include "cache/splice.h"
#include "reference.h"
#include "storage/temporary_folder.h"

namespace tightkv::test {
namespace {

constexpr int kLongLane = 4600;

LayerOptions filed_layer(Format format) {
  return {.kv_heads = 1, .head_dim = 32, .format = format, .recent = 8, .rope = Rope{{1, 0.01}}};
}

struct LongScene {
  LongScene(const LayerOptions& shape, const char* policy, const std::filesystem::path& folder)
      : layer(shape),
        cache({.layers = {shape},
               .policy = Policy{.name = policy, .summaries = 4},
               .threads = 1,
               .identity = "long",
               .working_set = 0.1,
               .page_folder = folder.string()}) {
    grow(0);
    Step(1, 20, layer).attend(sequence);
    fork = sequence.fork();
  }

  void grow(unsigned seed) {
    const auto held = std::ssize(sequence.read(0, 0).positions);
    const Step step(seed, static_cast<int>(std::max<std::int64_t>(kLongLane - held, 70)), layer);
    sequence.append(0, step.k.in(), step.v.in());
  }

  /// `at` is at least 200 tokens before the end.
  std::vector<std::function<void()>> calls(unsigned seed, std::int64_t at) {
    return {
        [=, this] { Step(seed, 1, layer).attend(sequence); },
        [=, this] { Step(seed, 70, layer).attend(sequence); },
        [=, this] { sequence.remove(at, at + 1 + seed % 90); },
        [=, this] { sequence.remove(at, at + 1 + seed % 90, true); },
        [=, this] {
          sequence = detail::with_keys_moved(sequence, std::array{detail::MovedLayer{0}},
                                             std::array{detail::KeyMove{at, at + 150, -3}});
        },
        [this] { sequence = cache.from_bytes(sequence.to_bytes()); },
        [this] { sequence.evict(0.95); },
        [=, this] { sequence.truncate(at); },
        [this] { sequence = fork.fork(); },
        [this] { fork = sequence.fork(); },
    };
  }

  LayerOptions layer;
  Cache cache;
  Sequence sequence = cache.sequence();
  Sequence fork = cache.sequence();
};

TEST(Filing, RandomCallsLeaveWhatTheyLeaveInMemory) {
  for (const Format format : {Format::kInt4, Format::kExact}) {
    const TemporaryFolder folder;
    LongScene plain(filed_layer(format), "keydiff", {});
    LongScene filing(plain.layer, "keydiff", folder.path);
    EXPECT_LT(filing.cache.stats().bytes, plain.cache.stats().bytes * 3 / 4);
    std::mt19937 random(static_cast<unsigned>(format));
    for (unsigned turn = 0; turn < 40; ++turn) {
      const auto at = static_cast<std::int64_t>(random() % (plain.sequence.length() - 200));
      const std::size_t kind = random() % plain.calls(0, 0).size();
      SCOPED_TRACE(testing::Message() << "turn " << turn << ", call " << kind);
      for (LongScene* scene : {&plain, &filing}) {
        scene->calls(turn, at)[kind]();
        scene->grow(turn);
      }
      ASSERT_EQ(contents(filing.cache, filing.sequence), contents(plain.cache, plain.sequence));
      Step question(turn, 2, plain.layer);
      const std::vector<float> expected = question.attend(plain.sequence);
      ASSERT_LT(relative_error(question.attend(filing.sequence), expected), 0.02);
    }
    EXPECT_EQ(filing.fork.to_bytes(), plain.fork.to_bytes());
    filing.sequence.close();
    filing.fork.close();
    EXPECT_EQ(filing.cache.stats().bytes, 0U);
  }
}

TEST(Filing, PoliciesScoreFiledPagesAsAnyOthers) {
  for (const char* policy : {"far_echo", "snapkv", "h2o", "expected_attention"}) {
    const TemporaryFolder folder;
    const LongScene plain(filed_layer(Format::kInt4), policy, {});
    const LongScene filing(plain.layer, policy, folder.path);
    const auto finite_scores = [](const LongScene& scene) {
      std::vector<float> scores = scene.sequence.scores(0, 0);
      std::erase_if(scores, [](float score) { return std::isinf(score); });
      return scores;
    };
    EXPECT_LT(relative_error(finite_scores(filing), finite_scores(plain)), 1e-3) << policy;
  }
}

TEST(Filing, ForksOnOtherThreadsFileTheSamePages) {
  const TemporaryFolder folder;
  const LongScene plain(filed_layer(Format::kInt4), "keydiff", {});
  const LongScene filing(plain.layer, "keydiff", folder.path);
  const auto go_on = [](const LongScene& scene, unsigned seed) {
    Sequence own = scene.sequence.fork();
    const Step text(seed, 3300, scene.layer);
    own.append(0, text.k.in(), text.v.in());
    for (unsigned token = 0; token < 20; ++token) Step(seed + token, 1, scene.layer).attend(own);
    return own.to_bytes();
  };
  std::vector<std::thread> threads;
  for (unsigned seed = 0; seed < 3; ++seed)
    threads.emplace_back([&, seed] { EXPECT_EQ(go_on(filing, seed), go_on(plain, seed)); });
  for (std::thread& thread : threads) thread.join();
}

TEST(Filing, RunningOutOfMemoryChangesNothing) {
  if (!kAllocationsAreHooked) GTEST_SKIP() << "a sanitizer has its own operator new";
  const TemporaryFolder folder;
  LongScene scene(filed_layer(Format::kInt4), "keydiff", folder.path);
  int failures = 0;
  for (const auto& call : scene.calls(5, 1000)) {
    const auto state = [&] {
      return std::tuple(scene.sequence.to_bytes(), scene.cache.stats().bytes);
    };
    const auto before = state();
    for (int attempt = 0;; ++attempt, ++failures) {
      failing_allocation = allocations + attempt + 1;
      try {
        call();
        failing_allocation = -1;
        break;
      } catch (const std::bad_alloc&) {
        ASSERT_EQ(state(), before) << attempt;
      }
    }
  }
  EXPECT_GT(failures, 20);
}

}  // namespace
}  // namespace tightkv::test
