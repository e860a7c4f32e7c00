#include <gtest/gtest.h>

#include <fstream>
#include <iterator>
#include <sstream>

#include "reference.h"
#include "storage/hash.h"
#include "storage/temporary_folder.h"
#include "storage/version_1.h"

namespace tightkv::test {
namespace {

double weighted_sum(const std::vector<float>& rows, std::size_t token, int dim) {
  double sum = 0;
  for (int c = 0; c < dim; ++c) sum += rows[token * dim + c] * (c % 7 - 2.5);
  return sum;
}

/// That of tests/python/released_files.py, from token `start` on.
Array noise(std::uint32_t seed, int start, int stop, int heads) {
  Array array(stop - start, heads, 32);
  std::uint32_t index = start * heads * 32 + seed * 1'000'003;
  for (float& value : array.data) {
    const std::uint32_t x = index++ * 2654435761U;
    value = static_cast<float>((x ^ x >> 15) * 2246822519U >> 22) / 256 - 2;
  }
  return array;
}

std::vector<double> next_row(std::istream& file) {
  std::string line;
  std::getline(file, line);
  std::istringstream numbers(line);
  return {std::istream_iterator<double>(numbers), {}};
}

TEST(Snapshot, EvictedSequencesOfVersion1GoOnAsTheyDid) {
  const LayerOptions layer{.kv_heads = 1,
                           .head_dim = 32,
                           .format = Format::kInt4,
                           .recent = 8,
                           .sinks = 2,
                           .rope = Rope{{1.0, 0.01}}};
  const auto folder = std::filesystem::path(TIGHTKV_TEST_DATA) / "snapshots/v1/evicted";
  for (const std::string policy :
       {"echo", "expected_attention", "h2o", "keydiff", "knorm", "snapkv", "streaming", "tova"}) {
    SCOPED_TRACE(policy);
    const Cache cache({.layers = {layer}, .policy = Policy{policy}, .identity = "version 1"});
    Sequence sequence = cache.load(folder / (policy + ".safetensors"));
    std::ifstream expected(folder / (policy + ".txt"));
    const std::vector<std::int64_t> held = sequence.read(0, 0).positions;
    EXPECT_EQ(std::vector<double>(held.begin(), held.end()), next_row(expected));
    next_row(expected);  // Scores.
    Array out(4, 2, 32);
    sequence.attend(0, noise(0, 200, 204, 2).in(), noise(1, 200, 204, 1).in(),
                    noise(2, 200, 204, 1).in(), out.out());
    EXPECT_LT(relative_error(out.data, next_row(expected)), 0.02);
  }
}

TEST(Snapshot, FilesOfVersion1HoldWhatTheyDid) {
  for (const Version1& saved : kVersion1) {
    SCOPED_TRACE(saved.format);
    const Cache cache = saved.cache();
    Sequence sequence = cache.load(saved.file());
    std::ifstream expected(saved.file(".txt"));
    std::array<double, 5> line{};
    for (int layer = 0; layer < 2; ++layer) {
      const Tokens tokens = sequence.read(layer, 0);
      for (std::size_t i = 0; i < tokens.positions.size(); ++i) {
        for (double& number : line) ASSERT_TRUE(expected >> number);
        ASSERT_EQ(tokens.positions[i], line[1]);
        ASSERT_NEAR(weighted_sum(tokens.keys, i, saved.head_dim), line[2], 1e-3);
        ASSERT_NEAR(weighted_sum(tokens.values, i, 24), line[3], 1e-3);
      }
    }
    EXPECT_FALSE(expected >> line[0]);

    const LayerOptions& layer = cache.options().layers[0];
    Step step(1, 3, layer, 2);
    const std::vector<double> reference = expected_output(sequence, layer, step);
    EXPECT_LT(relative_error(step.attend(sequence), reference), 0.02);
  }
}

TEST(Snapshot, ChecksumsAreXxh3) {
  EXPECT_EQ(detail::to_hex(digest({})), "99aa06d3014798d86001c324468d497f");
}

TEST(Snapshot, ContinuesBitForBitAndCarriesExtraBytes) {
  const LayerOptions layer{.kv_heads = 2, .head_dim = 33, .format = Format::kInt4, .recent = 8};
  const Cache cache({.layers = {layer}, .policy = Policy{"h2o"}, .budget = 40});
  Sequence saved = cache.sequence();
  Step(0, 200, layer).attend(saved);
  const TemporaryFolder folder;
  const std::vector<std::byte> extra{std::byte{1}, std::byte{2}};
  saved.save(folder.path / "a", extra);

  std::vector<std::byte> found;
  Sequence loaded = cache.load(folder.path / "a", &found);
  EXPECT_EQ(found, extra);
  for (unsigned seed = 1; seed < 5; ++seed) {
    Step step(seed, 40, layer);
    const std::vector<float> expected = step.attend(saved);
    EXPECT_EQ(step.attend(loaded), expected);
  }
  EXPECT_EQ(loaded.to_bytes(), saved.to_bytes());
  EXPECT_NE(snapshot_settings(folder.path / "a").find(R"("budget":40)"), std::string::npos);
  EXPECT_THROW(static_cast<void>(cache.load(folder.path / "b")), std::filesystem::filesystem_error);
}

TEST(Snapshot, ACutFileTakesNoPages) {
  const Cache cache = kVersion1[2].cache();
  const std::vector<std::byte> whole = kVersion1[2].cache().load(kVersion1[2].file()).to_bytes();
  for (std::size_t length = 0; length < whole.size(); length = 2 * length + 1) {
    EXPECT_THROW(static_cast<void>(cache.from_bytes({whole.data(), length})), SnapshotError);
    EXPECT_EQ(cache.stats().reserved_bytes, 0);
  }
}

TEST(Snapshot, AnIdentityThatIsNotTextIsRefused) {
  const Cache cache({.layers = {{.kv_heads = 1, .head_dim = 8}}, .identity = "\xff"});
  EXPECT_THROW(static_cast<void>(cache.sequence().to_bytes()), std::invalid_argument);
}

TEST(Snapshot, RunningOutOfSlabsLeavesNothingBehind) {
  const LayerOptions layer{.kv_heads = 1, .head_dim = 1024, .format = Format::kExact};
  const Array zeros(1000, 1, 1024);
  Sequence saved = Cache({.layers = {layer}}).sequence();
  saved.append(0, zeros.in(), zeros.in());

  // It hands out one slab, and the snapshot needs more.
  struct alignas(64) Slab {
    std::array<std::byte, 2 << 20> bytes;
    bool taken;
  };
  const auto slab = std::make_unique<Slab>();
  const Allocator allocator{
      [](void* context, std::size_t) {
        return std::exchange(static_cast<Slab*>(context)->taken, true) ? nullptr : context;
      },
      [](void* context, void*, std::size_t) { static_cast<Slab*>(context)->taken = false; },
      slab.get()};
  const Cache cache({.layers = {layer}, .allocator = allocator});
  EXPECT_THROW(static_cast<void>(cache.from_bytes(saved.to_bytes())), std::bad_alloc);
  EXPECT_EQ(cache.stats().bytes, 0);
  cache.sequence().close();
  EXPECT_FALSE(slab->taken);
}

}  // namespace
}  // namespace tightkv::test
