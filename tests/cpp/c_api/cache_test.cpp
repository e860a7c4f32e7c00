#include <gtest/gtest.h>

#include <cstdlib>
#include <cstring>
#include <thread>

#include "c_api/status.h"
#include "reference.h"

namespace tightkv::test {
namespace {

tkv_tensor tensor(const Array& array) {
  return tkv_contiguous(array.data.data(), TKV_FLOAT32, array.tokens, array.heads, array.dim);
}

class CApi : public testing::Test {
 protected:
  CApi() {
    layer.kv_heads = 2;
    layer.head_dim = 48;
    options.layers = &layer;
    options.layer_count = 1;
  }

  ~CApi() override {
    tkv_cache_destroy(cache);
    tkv_sequence_destroy(sequence);
  }

  void open() {
    ASSERT_TRUE(ok(tkv_cache_create(&options, &cache)));
    ASSERT_TRUE(ok(tkv_sequence_create(cache, &sequence)));
  }

  tkv_status attend(const Step& step, const tkv_attend_options* how = nullptr) {
    const tkv_tensor q = tensor(step.q), k = tensor(step.k), v = tensor(step.v);
    const tkv_tensor out = tensor(step.out);
    return tkv_sequence_attend(sequence, 0, &q, &k, &v, &out, how);
  }

  static std::int64_t length(const tkv_sequence* of) {
    std::int64_t tokens = -1;
    EXPECT_TRUE(ok(tkv_sequence_length(of, 0, &tokens)));
    return tokens;
  }

  std::vector<std::int64_t> positions(int head) {
    std::size_t count = 0;
    EXPECT_TRUE(ok(tkv_sequence_read(sequence, 0, head, 0, nullptr, nullptr, nullptr, &count)));
    std::vector<std::int64_t> held(count);
    EXPECT_TRUE(
        ok(tkv_sequence_read(sequence, 0, head, count, held.data(), nullptr, nullptr, &count)));
    return held;
  }

  const LayerOptions shape{.kv_heads = 2, .head_dim = 48};
  tkv_layer_options layer = TKV_LAYER_OPTIONS_INIT;
  tkv_cache_options options = TKV_CACHE_OPTIONS_INIT;
  tkv_cache* cache = nullptr;
  tkv_sequence* sequence = nullptr;
};

TEST_F(CApi, GivesTheSameBitsAsCppForTheSameOptions) {
  const std::vector<double> inv_freq{1, 0.1};
  const LayerOptions cpp{2, 48, 32, Format::kInt4, Format::kInt2, 7, 3, 150, Rope{inv_freq, true}};
  layer = {sizeof layer, 2, 48, 32, TKV_INT4, TKV_INT2, true, 7, 3, 150, inv_freq.data(), 2};
  options.dtype = TKV_BFLOAT16;
  options.shift_sinks = true;
  open();
  Sequence twin =
      Cache({.layers = {cpp}, .dtype = DType::kBFloat16, .shift_sinks = true}).sequence();

  const std::vector<float> sink_logits{0.5F, -1};
  std::vector<float> lse(400), twin_lse(400);
  const tkv_attend_options how{sizeof how, 0.3F, 5, {sink_logits.data(), 2}, lse.data(), 400};
  for (unsigned seed = 0; seed < 2; ++seed) {
    Step step(seed, 200, cpp);
    Array expected = step.out;
    twin.attend(0, step.q.in(), step.k.in(), step.v.in(), expected.out(),
                {0.3F, 5, sink_logits, twin_lse});
    ASSERT_TRUE(ok(attend(step, &how)));
    EXPECT_EQ(step.out.data, expected.data);
    EXPECT_EQ(lse, twin_lse);
  }

  Tokens tokens = twin.read(0, 1);
  std::vector<float> keys(tokens.keys.size()), values(tokens.values.size());
  std::size_t count = 0;
  const auto read = [&](std::size_t capacity) {
    return tkv_sequence_read(sequence, 0, 1, capacity, nullptr, keys.data(), values.data(), &count);
  };
  EXPECT_TRUE(fails(read(152), "capacity is 152, but the head has 153"));
  ASSERT_TRUE(ok(read(153)));
  EXPECT_EQ(keys, tokens.keys);
  EXPECT_EQ(values, tokens.values);
  EXPECT_EQ(positions(1), tokens.positions);
}

TEST_F(CApi, ForksBatchesAndRollsBack) {
  open();
  const Step prompt(0, 10, shape);
  const tkv_tensor keys = tensor(prompt.k);
  ASSERT_TRUE(ok(tkv_sequence_append(sequence, 0, &keys, &keys)));
  std::array<tkv_sequence*, 2> batch{sequence, nullptr};
  ASSERT_TRUE(ok(tkv_sequence_fork(sequence, &batch[1])));

  const Step step(1, 5, shape);
  const tkv_tensor q = tensor(step.q), k = tensor(step.k), out = tensor(step.out);
  const std::array<std::int64_t, 2> lengths{5, 0};
  ASSERT_TRUE(
      ok(tkv_cache_attend(cache, 0, batch.data(), lengths.data(), 2, &q, &k, &k, &out, nullptr)));
  const Array again(5, 2, 48);
  const tkv_tensor second = tensor(again);
  ASSERT_TRUE(ok(tkv_sequence_attend(sequence, 0, &q, nullptr, nullptr, &second, nullptr)));
  EXPECT_EQ(again.data, step.out.data);

  EXPECT_TRUE(ok(tkv_sequence_rollback(sequence, 2)));
  EXPECT_TRUE(ok(tkv_sequence_truncate(batch[1], 4)));
  EXPECT_EQ(length(sequence), 13);
  EXPECT_EQ(length(batch[1]), 4);
  tkv_sequence_destroy(batch[1]);
  tkv_stats stats = TKV_STATS_INIT;
  ASSERT_TRUE(ok(tkv_cache_stats(cache, &stats)));
  EXPECT_EQ(stats.sequences, 1);
}

TEST_F(CApi, EvictsByAPolicyOrByTheCallersScores) {
  layer.recent = layer.sinks = 0;
  options.policy = "streaming";
  open();
  ASSERT_TRUE(ok(attend(Step(0, 8, shape))));
  const std::array<std::int64_t, 2> chosen{1, 6};
  ASSERT_TRUE(ok(tkv_sequence_protect(sequence, chosen.data(), 1)));
  ASSERT_TRUE(ok(tkv_sequence_evict(sequence, 0.5, TKV_DEFAULT)));
  EXPECT_EQ(positions(0), (std::vector<std::int64_t>{1, 5, 6, 7}));

  std::array<float, 4> own{};
  std::size_t count = 0;
  ASSERT_TRUE(ok(tkv_sequence_scores(sequence, 0, 0, 4, own.data(), &count)));
  EXPECT_LT(own[2], own[3]);
  const std::array<float, 4> falling{4, 3, 2, 1};
  const std::array<tkv_floats, 2> scores{{{falling.data(), 4}, {own.data(), 4}}};
  EXPECT_TRUE(
      fails(tkv_sequence_evict_by(sequence, 0.75, TKV_SHARE_HEAD, scores.data(), 1), "2 KV heads"));
  ASSERT_TRUE(ok(tkv_sequence_evict_by(sequence, 0.75, TKV_SHARE_HEAD, scores.data(), 2)));
  EXPECT_EQ(positions(0), (std::vector<std::int64_t>{1, 5, 6}));
  ASSERT_TRUE(ok(tkv_sequence_retain(sequence, 0, 1, chosen.data(), 2)));
  EXPECT_EQ(positions(1), (std::vector<std::int64_t>{1, 6}));
}

TEST_F(CApi, UsesTheEmbeddersAllocatorAndThreads) {
  struct Host {
    std::size_t bytes = 0;
    int loops = 0;
    bool exhausted = true;
  } host;
  options.allocator = {[](void* context, std::size_t bytes) -> void* {
                         auto& self = *static_cast<Host*>(context);
                         if (self.exhausted) return nullptr;
                         self.bytes += bytes;
                         return ::operator new (bytes, std::align_val_t{64}, std::nothrow);
                       },
                       [](void* context, void* memory, std::size_t bytes) {
                         static_cast<Host*>(context)->bytes -= bytes;
                         ::operator delete (memory, std::align_val_t{64});
                       },
                       &host};
  options.parallel_for = {[](void* context, std::size_t count, tkv_task task, void* argument) {
                            ++static_cast<Host*>(context)->loops;
                            while (count-- > 0) task(argument, count);
                          },
                          &host};
  options.threads = 3;
  open();
  const Step step(0, 200, shape);
  EXPECT_TRUE(fails(attend(step), "out of memory", TKV_OUT_OF_MEMORY));
  host.exhausted = false;
  EXPECT_TRUE(ok(attend(step)));
  EXPECT_GT(host.bytes, 0);
  EXPECT_GT(host.loops, 0);
  tkv_cache_destroy(std::exchange(cache, nullptr));
  EXPECT_EQ(length(sequence), 200);
  tkv_sequence_destroy(std::exchange(sequence, nullptr));
  EXPECT_EQ(host.bytes, 0);
}

TEST_F(CApi, ReportsEachFailureAndChangesNothing) {
  options.max_bytes = 100'000;
  open();
  const Step step(0, 3, shape);
  tkv_tensor k = tensor(step.k);
  EXPECT_TRUE(fails(attend(Step(0, 2000, shape)), "max_bytes", TKV_CACHE_FULL));
  EXPECT_TRUE(fails(tkv_sequence_append(nullptr, 0, &k, &k), "sequence is a null pointer"));
  EXPECT_TRUE(fails(tkv_sequence_attend(sequence, 0, &k, &k, nullptr, &k, nullptr), "v is a null"));
  EXPECT_TRUE(fails(tkv_sequence_retain(sequence, 0, 0, nullptr, 1), "positions is a null"));
  EXPECT_TRUE(fails(tkv_sequence_evict(sequence, 0.5, 256), "share is 256"));
  EXPECT_TRUE(fails(tkv_sequence_fork(sequence, nullptr), "fork is a null pointer"));
  k.dtype = 256;
  EXPECT_TRUE(fails(tkv_sequence_append(sequence, 0, &k, &k), "has the dtype 256"));
  EXPECT_EQ(length(sequence), 0);
  std::thread([] { EXPECT_STREQ(tkv_last_error(), ""); }).join();
}

TEST_F(CApi, RefusesBadOptions) {
  const tkv_policy_parameter unknown{"colour", 1};
  options.policy_parameters = &unknown;
  options.policy_parameter_count = 1;
  EXPECT_TRUE(fails(tkv_cache_create(&options, &cache), "name the policy"));
  options.policy = "keydiff";
  EXPECT_TRUE(fails(tkv_cache_create(&options, &cache), "colour"));
  layer.format = 5;
  EXPECT_TRUE(fails(tkv_cache_create(&options, &cache), "format is 5"));
  layer.size = 0;
  EXPECT_TRUE(fails(tkv_cache_create(&options, &cache), "initialize it with its TKV_*_INIT"));
  EXPECT_EQ(cache, nullptr);
}

TEST_F(CApi, TakesFieldsThatAShorterStructLacksAsZero) {
  // Back to back, so that what follows each one's last field is not zero.
  constexpr std::size_t kLayerBytes = 72;
  layer.size = kLayerBytes;
  alignas(tkv_layer_options) std::array<std::byte, 2 * kLayerBytes> layers{};
  std::memcpy(layers.data(), &layer, kLayerBytes);
  std::memcpy(layers.data() + kLayerBytes, &layer, kLayerBytes);
  options.layers = reinterpret_cast<const tkv_layer_options*>(layers.data());
  options.layer_count = 2;
  open();
  tkv_attend_options how = TKV_ATTEND_OPTIONS_INIT;
  how.size = 48;
  how.chunk = -5;
  EXPECT_TRUE(ok(attend(Step(0, 10, shape), &how)));
  EXPECT_TRUE(fails(tkv_sequence_remove(sequence, 0, 1, true), "layer 0 has no rope"));
  how.size = sizeof how;
  EXPECT_TRUE(fails(attend(Step(0, 10, shape), &how), "chunk is -5"));
}

TEST_F(CApi, RemovesMasksAndReadsRangesAsCppDoes) {
  layer.no_rope = 1;
  open();
  LayerOptions cpp = shape;
  cpp.rope = Rope::none();
  Sequence twin = Cache({.layers = {cpp}}).sequence();
  tkv_attend_options how = TKV_ATTEND_OPTIONS_INIT;
  how.chunk = 70;
  how.threads = 1;
  how.non_causal = 1;
  const Step step(0, 200, cpp);
  ASSERT_TRUE(ok(attend(step, &how)));
  EXPECT_EQ(step.out.data,
            Step(step).attend(twin, 0, {.causal = false, .threads = 1, .chunk = 70}));

  ASSERT_TRUE(ok(tkv_sequence_remove(sequence, 20, 50, true)));
  ASSERT_TRUE(ok(tkv_sequence_remove(sequence, 0, 5, false)));
  EXPECT_EQ(length(sequence), 170);
  Array values(30, 2, 48), expected = values;
  twin.read_range(0, 50, std::nullopt, expected.out());
  const tkv_tensor v = tensor(values);
  ASSERT_TRUE(ok(tkv_sequence_read_range(sequence, 0, 20, nullptr, &v)));
  EXPECT_EQ(values.data, expected.data);
  EXPECT_TRUE(fails(tkv_sequence_read_range(sequence, 0, 0, nullptr, &v), "holds only 25"));
}

TEST_F(CApi, TakesStructsFromALaterHeaderUnlessTheySetItsNewFields) {
  struct Later {
    tkv_layer_options known;
    std::int64_t added;
  };
  layer.size = sizeof(Later);
  std::array<Later, 2> layers{{{layer, 0}, {layer, 1}}};
  options.layers = &layers[0].known;
  options.layer_count = 2;
  EXPECT_TRUE(fails(tkv_cache_create(&options, &cache), "layers[1] sets a field"));
  layers[1].added = 0;
  EXPECT_TRUE(ok(tkv_cache_create(&options, &cache)));
}

TEST_F(CApi, NamesItsInstructionSets) {
  const char* name = nullptr;
  ASSERT_TRUE(ok(tkv_isa(&name)));
  EXPECT_EQ(name, isa());
  EXPECT_STREQ(tkv_supported_isa(supported_isas().size() - 1), "scalar");
  EXPECT_EQ(tkv_supported_isa(supported_isas().size()), nullptr);
}

TEST_F(CApi, OptionsAreSetFromText) {
  EXPECT_TRUE(ok(tkv_layer_options_set(&layer, "format", "int3")));
  EXPECT_TRUE(ok(tkv_layer_options_set(&layer, "window", "100")));
  EXPECT_TRUE(ok(tkv_cache_options_set(&options, "dtype", "bfloat16")));
  EXPECT_TRUE(ok(tkv_cache_options_set(&options, "max_bytes", "5000000000")));
  EXPECT_TRUE(ok(tkv_cache_options_set(&options, "skip_values", "1")));
  EXPECT_TRUE(ok(tkv_cache_options_set(&options, "working_set", "0.25")));
  EXPECT_TRUE(ok(tkv_cache_options_set(&options, "identity", "a model")));

  for (const char* text : {"", "0", "-0.1", "1.5", "10%", "0,1", "nan"})
    EXPECT_TRUE(fails(tkv_cache_options_set(&options, "working_set", text), "at most 1, such as"));
  EXPECT_TRUE(fails(tkv_layer_options_set(&layer, "format", "q4_0"),
                    R"(format is "q4_0"; use one of exact)"));
  for (const char* text : {"", "-1", "12k", " 5", "99999999999"}) {
    EXPECT_TRUE(fails(tkv_layer_options_set(&layer, "window", text), "use a whole number from 0"));
  }
  EXPECT_TRUE(fails(tkv_cache_options_set(&options, "skip_values", "true"), "use 0 or 1"));
  EXPECT_TRUE(fails(tkv_cache_options_set(&options, "format", "int4"), "use one of dtype, budget"));
  EXPECT_TRUE(fails(tkv_cache_options_set(&options, "dtype", nullptr), "text is a null pointer"));

  EXPECT_EQ(std::tuple(layer.format, layer.window, layer.head_dim), std::tuple(TKV_INT3, 100, 48));
  EXPECT_EQ(std::tuple(options.dtype, options.max_bytes, options.skip_values),
            std::tuple(TKV_BFLOAT16, 5'000'000'000, 1));
  EXPECT_STREQ(options.identity, "a model");
  EXPECT_EQ(options.working_set, 0.25);
  open();
}

}  // namespace
}  // namespace tightkv::test
