// Every allocation of every kind of call fails in turn. The call must change nothing, and leak
// nothing.
#include <gtest/gtest.h>

#include <functional>
#include <new>
#include <thread>

#include "allocation_hooks.h"
#include "cache/splice.h"
#include "cache/state.h"
#include "reference.h"
#include "storage/temporary_folder.h"

namespace tightkv::test {
namespace {

const LayerOptions kFull{
    .kv_heads = 2, .head_dim = 32, .format = Format::kInt4, .recent = 8, .rope = Rope{{1}}};

/// Hands out a single slab.
Allocator one_slab(bool& taken) {
  return {[](void* context, std::size_t bytes) -> void* {
            bool& in_use = *static_cast<bool*>(context);
            void* slab = in_use ? nullptr : ::operator new (bytes, std::align_val_t{64});
            in_use = true;
            return slab;
          },
          [](void* context, void* memory, std::size_t /*bytes*/) {
            *static_cast<bool*>(context) = false;
            ::operator delete (memory, std::align_val_t{64});
          },
          &taken};
}

/// A sequence whose next calls seal, slide a window and evict under a budget, on pages shared with
/// a fork.
struct Scene {
  explicit Scene(const char* policy) : cache(options(policy)) {
    for (int layer = 0; layer < 2; ++layer) Step(layer, 150, kFull).attend(sequence, layer);
    fork = sequence.fork();
    snapshot = sequence.to_bytes();
  }

  CacheOptions options(const char* policy) {
    LayerOptions sliding = kFull;
    sliding.window = 30;
    return {.layers = {sliding, kFull},
            .policy = Policy{.name = policy, .summaries = 4},
            .budget = 100,
            .threads = 1,
            .identity = "scene",
            .allocator = one_slab(slab_taken)};
  }

  [[nodiscard]] auto state() const {
    const Stats stats = cache.stats();
    return std::tuple(sequence.to_bytes(), fork.to_bytes(), stats.bytes, stats.sequences);
  }

  [[nodiscard]] std::vector<std::pair<const char*, std::function<void()>>> calls() {
    return {
        {"put", [&] { store.put(tokens, fork); }},
        {"get", [&] { static_cast<void>(store.get(tokens)); }},
        {"put_whole", [&] { store.put_whole(tokens, fork); }},
        {"pin", [&] { store.pin(tokens); }},
        {"slide", [&] { step.attend(sequence, 0); }},
        {"reach the budget", [&] { step.attend(sequence, 1); }},
        {"append", [&] { fork.append(1, step.k.in(), step.v.in()); }},
        {"query", [&] { fork.attend(1, step.q.in(), step.out.out()); }},
        {"batch",
         [&] {
           cache.attend(1, both, step.q.in(), step.k.in(), step.v.in(), lengths, step.out.out());
         }},
        {"rollback", [&] { sequence.rollback(60); }},
        {"protect", [&] { sequence.protect(positions); }},
        {"retain", [&] { sequence.retain(1, 0, positions); }},
        {"remove", [&] { sequence.remove(100, 103); }},
        {"close a gap", [&] { sequence.remove(1, 20, true); }},
        {"move keys",
         [&] {
           sequence = detail::with_keys_moved(sequence, std::array{detail::MovedLayer{1}},
                                              std::array{detail::KeyMove{10, 130, -3}});
         }},
        {"splice",
         [&] {
           static_cast<void>(detail::splice(cache, std::array{detail::Piece{&fork, 140, 150}}));
         }},
        {"both ways", [&] { step.attend(sequence, 1, {.causal = false, .chunk = 50}); }},
        {"read_range", [&] { fork.read_range(0, 100, newest.out(), std::nullopt); }},
        {"split a page",
         [&] { sequence.remove(sequence.length(1) - 4, sequence.length(1) - 2, true); }},
        {"evict", [&] { fork.evict(0.4); }},
        {"read", [&] { static_cast<void>(fork.read(1, 0)); }},
        {"fork", [&] { static_cast<void>(sequence.fork()); }},
        {"new cache", [&] { static_cast<void>(Cache(cache.options()).sequence()); }},
        {"to_bytes", [&] { static_cast<void>(sequence.to_bytes()); }},
        {"from_bytes", [&] { static_cast<void>(cache.from_bytes(snapshot)); }},
        {"save", [&] { sequence.save(file); }},
        {"load", [&] { static_cast<void>(cache.load(file)); }},
    };
  }

  bool slab_taken = false;
  Cache cache;
  Sequence sequence = cache.sequence();
  Sequence fork = cache.sequence();
  PrefixStore store{cache};
  Step step{2, 70, kFull};
  Array newest{40, 2, 32};
  std::vector<std::byte> snapshot;
  const std::vector<std::int64_t> tokens = std::vector<std::int64_t>(150, 7);
  const std::array<Sequence*, 2> both{&sequence, &fork};
  const std::array<std::int64_t, 2> lengths{30, 40};
  const std::array<std::int64_t, 2> positions{0, 2};
  const TemporaryFolder folder;
  const std::filesystem::path file = folder.path / "snapshot";
};

/// Tries each call, with `squeeze(attempt)` before and `relax()` after, until it goes through.
int count_failures(Scene& scene, const std::function<void(int)>& squeeze,
                   const std::function<void()>& relax) {
  int failures = 0;
  for (const auto& [name, call] : scene.calls()) {
    const auto before = scene.state();
    for (int attempt = 0;; ++attempt, ++failures) {
      squeeze(attempt);
      try {
        call();
        relax();
        break;
      } catch (const std::bad_alloc&) {
        relax();
      }
      if (scene.state() != before) {
        ADD_FAILURE() << name << " changed the cache at failure " << attempt;
        return 0;
      }
    }
  }
  return failures;
}

/// A thread keeps scratch memory until it ends, and a first run fills statics.
void expect_no_leak(const std::function<void()>& work) {
  std::thread([] {
    Scene scene("keydiff");
    for (const auto& [name, call] : scene.calls()) call();
  }).join();
  const std::int64_t before = live_allocations;
  std::thread(work).join();
  EXPECT_EQ(live_allocations, before);
}

class OutOfMemory : public testing::TestWithParam<const char*> {};

TEST_P(OutOfMemory, OnTheHeapChangesNothing) {
  if (!kAllocationsAreHooked) GTEST_SKIP() << "a sanitizer has its own operator new";
  expect_no_leak([] {
    Scene scene(GetParam());
    const auto squeeze = [](int attempt) { failing_allocation = allocations + attempt + 1; };
    EXPECT_GT(count_failures(scene, squeeze, [] { failing_allocation = -1; }), 200);
  });
}

TEST_P(OutOfMemory, InThePoolChangesNothing) {
  expect_no_leak([] {
    Scene scene(GetParam());
    detail::Pool& pool = detail::Access::state(scene.cache)->runtime.pool;
    std::vector<detail::Pool::NewBlock> filler;
    const auto leave_room = [&](int kilobytes) {
      try {
        while (true) filler.push_back(pool.allocate(960));
      } catch (const std::bad_alloc&) {
        std::sort(filler.begin(), filler.end());
        filler.resize(filler.size() - kilobytes);
      }
    };
    EXPECT_GT(count_failures(scene, leave_room, [&] { filler.clear(); }), 100);
  });
}

INSTANTIATE_TEST_SUITE_P(Policies, OutOfMemory, testing::Values("far_echo", "snapkv"));

}  // namespace
}  // namespace tightkv::test
