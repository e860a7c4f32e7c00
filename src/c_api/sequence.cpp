#include "c_api/arguments.h"
#include "c_api/guard.h"
#include "c_api/handles.h"
#include "c_api/options.h"
#include "cache/state.h"

using namespace tightkv;
using namespace tightkv::detail;

namespace {

template <class Handle>
auto& unwrap(Handle* handle) {
  return required("sequence", handle).sequence;
}

void check_capacity(std::size_t capacity, std::size_t tokens) {
  if (capacity < tokens) {
    refuse("capacity is ", capacity, ", but the head has ", tokens,
           " tokens; pass larger arrays, or null ones to learn the count");
  }
}

template <class T>
void copy_if_wanted(const std::vector<T>& from, T* to) {
  if (to != nullptr) std::copy(from.begin(), from.end(), to);
}

Scores scores_by_layer(const Sequence& sequence, std::span<const tkv_floats> lanes) {
  const std::vector<LayerConfig>& layers = Access::state(sequence).cache->layers;
  std::size_t heads = 0;
  for (const LayerConfig& layer : layers) heads += layer.heads;
  if (lanes.size() != heads) {
    refuse("scores has ", lanes.size(), " entries, but the layers have ", heads,
           " KV heads in all; pass one for each");
  }
  Scores scores;
  auto next = lanes.begin();
  for (const LayerConfig& layer : layers) {
    for (std::vector<float>& lane : scores.emplace_back(layer.heads)) {
      const std::span<const float> given = span_of("an entry of scores", *next++);
      lane.assign(given.begin(), given.end());
    }
  }
  return scores;
}

}  // namespace

tkv_status tkv_sequence_create(const tkv_cache* cache, tkv_sequence** sequence) {
  return guard([&] {
    tkv_sequence*& result = required("sequence", sequence);
    result = new tkv_sequence{required("cache", cache).cache.sequence()};
  });
}

tkv_status tkv_sequence_fork(const tkv_sequence* sequence, tkv_sequence** fork) {
  return guard([&] {
    tkv_sequence*& result = required("fork", fork);
    result = new tkv_sequence{unwrap(sequence).fork()};
  });
}

void tkv_sequence_destroy(tkv_sequence* sequence) { delete sequence; }

tkv_status tkv_sequence_attend(tkv_sequence* sequence, int32_t layer, const tkv_tensor* q,
                               const tkv_tensor* k, const tkv_tensor* v, const tkv_tensor* out,
                               const tkv_attend_options* options) {
  return guard([&] {
    Sequence& self = unwrap(sequence);
    if (k == nullptr && v == nullptr) {
      return self.attend(layer, input_of("q", q), output_of("out", out),
                         attend_options_of(options));
    }
    self.attend(layer, input_of("q", q), input_of("k", k), input_of("v", v), output_of("out", out),
                attend_options_of(options));
  });
}

tkv_status tkv_sequence_append(tkv_sequence* sequence, int32_t layer, const tkv_tensor* k,
                               const tkv_tensor* v) {
  return guard([&] { unwrap(sequence).append(layer, input_of("k", k), input_of("v", v)); });
}

tkv_status tkv_sequence_length(const tkv_sequence* sequence, int32_t layer, int64_t* length) {
  return guard([&] { required("length", length) = unwrap(sequence).length(layer); });
}

tkv_status tkv_sequence_read(const tkv_sequence* sequence, int32_t layer, int32_t head,
                             size_t capacity, int64_t* positions, float* keys, float* values,
                             size_t* count) {
  return guard([&] {
    const Tokens tokens = unwrap(sequence).read(layer, head);
    if (positions != nullptr || keys != nullptr || values != nullptr) {
      check_capacity(capacity, tokens.positions.size());
    }
    required("count", count) = tokens.positions.size();
    copy_if_wanted(tokens.positions, positions);
    copy_if_wanted(tokens.keys, keys);
    copy_if_wanted(tokens.values, values);
  });
}

tkv_status tkv_sequence_read_range(const tkv_sequence* sequence, int32_t layer, int64_t start,
                                   const tkv_tensor* k, const tkv_tensor* v) {
  return guard([&] {
    const auto if_wanted = [](std::string_view name, const tkv_tensor* tensor) {
      return tensor == nullptr ? std::nullopt : std::optional(output_of(name, tensor));
    };
    unwrap(sequence).read_range(layer, start, if_wanted("k", k), if_wanted("v", v));
  });
}

tkv_status tkv_sequence_scores(const tkv_sequence* sequence, int32_t layer, int32_t head,
                               size_t capacity, float* scores, size_t* count) {
  return guard([&] {
    const std::vector<float> found = unwrap(sequence).scores(layer, head);
    if (scores != nullptr) check_capacity(capacity, found.size());
    required("count", count) = found.size();
    copy_if_wanted(found, scores);
  });
}

tkv_status tkv_sequence_truncate(tkv_sequence* sequence, int64_t length) {
  return guard([&] { unwrap(sequence).truncate(length); });
}

tkv_status tkv_sequence_rollback(tkv_sequence* sequence, int64_t tokens) {
  return guard([&] { unwrap(sequence).rollback(tokens); });
}

tkv_status tkv_sequence_remove(tkv_sequence* sequence, int64_t start, int64_t stop,
                               bool close_gap) {
  return guard([&] { unwrap(sequence).remove(start, stop, close_gap); });
}

tkv_status tkv_sequence_retain(tkv_sequence* sequence, int32_t layer, int32_t head,
                               const int64_t* positions, size_t count) {
  return guard(
      [&] { unwrap(sequence).retain(layer, head, span_of("positions", positions, count)); });
}

tkv_status tkv_sequence_protect(tkv_sequence* sequence, const int64_t* positions, size_t count) {
  return guard([&] { unwrap(sequence).protect(span_of("positions", positions, count)); });
}

tkv_status tkv_sequence_evict(tkv_sequence* sequence, double keep, tkv_share share) {
  return guard([&] { unwrap(sequence).evict(keep, share_of("share", share)); });
}

tkv_status tkv_sequence_evict_by(tkv_sequence* sequence, double keep, tkv_share share,
                                 const tkv_floats* scores, size_t count) {
  return guard([&] {
    Sequence& self = unwrap(sequence);
    self.evict(keep, scores_by_layer(self, span_of("scores", scores, count)),
               share_of("share", share));
  });
}
