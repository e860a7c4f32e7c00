// Decodes 1,000 tokens through a 4-bit cache.
//
//   cc decode.c $(pkg-config --cflags --libs tightkv) -o decode
#include <stdio.h>
#include <stdlib.h>
#include <tightkv/c_api.h>

enum { kHeads = 8, kKvHeads = 2, kDim = 64, kTokens = 1000 };

static void check(tkv_status status) {
  if (status == TKV_OK) return;
  fprintf(stderr, "tightkv: %s\n", tkv_last_error());
  exit(EXIT_FAILURE);
}

// Stands in for a model's projections: numbers from 0 to 1.
static void fill(float* values, int count) {
  for (int i = 0; i < count; ++i) values[i] = (float)rand() / (float)RAND_MAX;
}

int main(void) {
  tkv_layer_options layer = TKV_LAYER_OPTIONS_INIT;
  layer.kv_heads = kKvHeads;
  layer.head_dim = kDim;
  layer.format = TKV_INT4;
  tkv_cache_options options = TKV_CACHE_OPTIONS_INIT;
  options.layers = &layer;
  options.layer_count = 1;

  tkv_cache* cache = NULL;
  tkv_sequence* sequence = NULL;
  check(tkv_cache_create(&options, &cache));
  check(tkv_sequence_create(cache, &sequence));

  static float q[kHeads * kDim], k[kKvHeads * kDim], v[kKvHeads * kDim], out[kHeads * kDim];
  const tkv_tensor queries = tkv_contiguous(q, TKV_FLOAT32, 1, kHeads, kDim);
  const tkv_tensor keys = tkv_contiguous(k, TKV_FLOAT32, 1, kKvHeads, kDim);
  const tkv_tensor values = tkv_contiguous(v, TKV_FLOAT32, 1, kKvHeads, kDim);
  const tkv_tensor output = tkv_contiguous(out, TKV_FLOAT32, 1, kHeads, kDim);
  for (int token = 0; token < kTokens; ++token) {
    fill(q, kHeads * kDim);
    fill(k, kKvHeads * kDim);
    fill(v, kKvHeads * kDim);
    check(tkv_sequence_attend(sequence, 0, &queries, &keys, &values, &output, NULL));
  }

  tkv_stats stats = TKV_STATS_INIT;
  check(tkv_cache_stats(cache, &stats));
  printf("%d tokens in %zu bytes; out[0] = %.2f\n", kTokens, stats.bytes, out[0]);

  tkv_sequence_destroy(sequence);
  tkv_cache_destroy(cache);
  // Attention averages the values, whose mean is a half.
  return out[0] > 0.4F && out[0] < 0.6F ? EXIT_SUCCESS : EXIT_FAILURE;
}
