#include "tightkv/cache.h"

#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <memory>
#include <tuple>

#include "arrays.h"
#include "bindings.h"
#include "cache/late_scores.h"
#include "cache/state.h"
#include "interpreter.h"
#include "options.h"
#include "vectors.h"

namespace tightkv::python {
namespace {

using namespace nb::literals;

/// A flat NumPy array that takes over the vector's memory.
template <class T>
nb::object to_numpy(std::vector<T> values) {
  auto owned = std::make_unique<std::vector<T>>(std::move(values));
  owned->reserve(1);
  const nb::capsule owner(
      owned.get(), [](void* vector) noexcept { delete static_cast<std::vector<T>*>(vector); });
  std::vector<T>* vector = owned.release();
  return nb::ndarray<nb::numpy, T>(vector->data(), {vector->size()}, owner).cast();
}

std::optional<Share> share_named(std::optional<std::string_view> name) {
  return name ? std::optional(parse_share(*name)) : std::nullopt;
}

/// scale, softcap, sink_logits, causal, chunk and threads.
using Keywords =
    std::tuple<std::optional<float>, std::optional<float>, std::optional<Vector<float>>, bool,
               std::optional<std::int64_t>, std::optional<int>>;

/// The arguments that every form of `attend` shares, and its result.
class Attention {
 public:
  Attention(const Cache& cache, int layer, nb::handle q, const Keywords& keywords, bool return_lse,
            nb::handle out)
      : q_("q", q),
        result_(out.is_none() ? q_.empty_like(value_dim(cache, layer)) : nb::borrow(out)),
        out_("out", result_, out.is_none() ? Array::Use::kFill : Array::Use::kWrite) {
    const auto& [scale, softcap, sink_logits, causal, chunk, threads] = keywords;
    options_ = {
        .scale = scale, .softcap = softcap, .causal = causal, .threads = threads, .chunk = chunk};
    if (sink_logits) {
      if (sink_logits->size() == 0) {
        throw std::invalid_argument("sink_logits is empty; pass one for each query head, or None");
      }
      options_.sink_logits = span_of(*sink_logits);
    }
    if (!return_lse) return;
    const auto [lse, data] = q_.empty_per_head();
    options_.lse = {data, static_cast<std::size_t>(q_.input().shape[0] * q_.input().shape[1])};
    result_ = nb::make_tuple(result_, lse);
  }

  /// Calls `attend(q, out, options)` without the interpreter's lock.
  template <class Attend>
  nb::object run(const Attend& attend) const {
    {
      const WithoutLock unlocked;
      attend(q_.input(), out_.output(), options_);
    }
    return result_;
  }

 private:
  /// A layer that does not exist is the library's to refuse.
  static int value_dim(const Cache& cache, int layer) {
    const std::vector<LayerOptions>& layers = cache.options().layers;
    return layer >= 0 && layer < std::ssize(layers) ? layers[layer].value_dim.value_or(0) : 0;
  }

  Array q_;
  nb::object result_;
  Array out_;
  AttendOptions options_;
};

nb::object attend_one(Sequence& self, const Cache& cache, int layer, nb::handle q, nb::handle k,
                      nb::handle v, const Keywords& keywords, bool return_lse, nb::handle out) {
  const Attention call(cache, layer, q, keywords, return_lse, out);
  if (k.is_none() && v.is_none()) {
    return call.run(
        [&](const Tensor& queries, const MutableTensor& output, const AttendOptions& options) {
          self.attend(layer, queries, output, options);
        });
  }
  const Array keys("k", k);
  const Array values("v", v);
  return call.run(
      [&](const Tensor& queries, const MutableTensor& output, const AttendOptions& options) {
        self.attend(layer, queries, keys.input(), values.input(), output, options);
      });
}

nb::object attend_many(const Cache& self, int layer, const std::vector<Sequence*>& sequences,
                       nb::handle q, nb::handle k, nb::handle v,
                       const std::vector<std::int64_t>& lengths, const Keywords& keywords,
                       bool return_lse, nb::handle out) {
  const Attention call(self, layer, q, keywords, return_lse, out);
  const Array keys("k", k);
  const Array values("v", v);
  return call.run([&](const Tensor& queries, const MutableTensor& output,
                      const AttendOptions& options) {
    self.attend(layer, sequences, queries, keys.input(), values.input(), lengths, output, options);
  });
}

void append(Sequence& self, int layer, nb::handle k, nb::handle v) {
  const Array keys("k", k);
  const Array values("v", v);
  const WithoutLock unlocked;
  self.append(layer, keys.input(), values.input());
}

nb::tuple read(const Sequence& self, const Cache& cache, int layer, int head) {
  Tokens tokens = without_lock([&] { return self.read(layer, head); });
  const LayerOptions& shape = cache.options().layers[layer];
  const std::size_t count = tokens.positions.size();
  return nb::make_tuple(to_numpy(std::move(tokens.positions)),
                        to_numpy(std::move(tokens.keys)).attr("reshape")(count, shape.head_dim),
                        to_numpy(std::move(tokens.values)).attr("reshape")(count, shape.value_dim));
}

void read_range(const Sequence& self, int layer, std::int64_t start, nb::handle k, nb::handle v) {
  const auto if_wanted = [](const char* name, nb::handle array) {
    return array.is_none() ? std::nullopt
                           : std::optional(Array(name, array, Array::Use::kWrite).output());
  };
  const std::optional<MutableTensor> keys = if_wanted("k", k);
  const std::optional<MutableTensor> values = if_wanted("v", v);
  const WithoutLock unlocked;
  self.read_range(layer, start, keys, values);
}

detail::LayerScores layer_scores(const std::vector<Vector<float>>& heads) {
  detail::LayerScores scores;
  for (const Vector<float>& head : heads)
    scores.emplace_back(head.data(), head.data() + head.size());
  return scores;
}

void evict(Sequence& self, double keep, std::optional<std::string_view> share,
           const std::optional<std::vector<std::vector<Vector<float>>>>& given) {
  const WithoutLock unlocked;
  if (!given) return self.evict(keep, share_named(share));
  Scores scores;
  for (const auto& layer : *given) scores.push_back(layer_scores(layer));
  self.evict(keep, scores, share_named(share));
}

/// `score` must outlive the cache's calls. A reference of our own would hide a cycle from Python.
void score_by(const Cache& self, nb::handle score) {
  detail::Access::state(self)->policy.score_by([score](detail::ScoringInput input) {
    return with_lock([&] {
      nb::list heads;
      for (std::size_t head = 0; head < input.tokens.size(); ++head) {
        Tokens& tokens = input.tokens[head];
        heads.append(nb::make_tuple(
            to_numpy(std::move(tokens.positions)), to_numpy(std::move(tokens.keys)),
            to_numpy(std::move(tokens.values)), to_numpy(std::move(input.queries[head]))));
      }
      const nb::object arrays =
          surviving_exit([&] { return score(input.layer, input.group, heads); });
      return layer_scores(nb::cast<std::vector<Vector<float>>>(arrays));
    });
  });
}

}  // namespace

void bind_cache(nb::module_& module) {
  nb::class_<Sequence>(module, "Sequence")
      .def("attend", attend_one, "cache"_a, "layer"_a, "q"_a.none(), "k"_a.none(), "v"_a.none(),
           "keywords"_a, "return_lse"_a, "out"_a.none())
      .def("append", append, "layer"_a, "k"_a.none(), "v"_a.none())
      .def("length", &Sequence::length, Unlocked())
      .def("read", read)
      .def("read_range", read_range, "layer"_a, "start"_a, "k"_a.none(), "v"_a.none())
      .def("fork", &Sequence::fork, Unlocked())
      .def("truncate", &Sequence::truncate, Unlocked())
      .def("rollback", &Sequence::rollback, Unlocked())
      .def("remove", &Sequence::remove, Unlocked())
      .def(
          "retain",
          [](Sequence& self, int layer, int head, const Vector<std::int64_t>& positions) {
            self.retain(layer, head, span_of(positions));
          },
          Unlocked())
      .def("evict", evict, "keep"_a, "share"_a.none(), "scores"_a.none())
      .def(
          "protect",
          [](Sequence& self, const Vector<std::int64_t>& positions) {
            self.protect(span_of(positions));
          },
          Unlocked())
      .def("scores",
           [](const Sequence& self, int layer, int head) {
             return to_numpy(without_lock([&] { return self.scores(layer, head); }));
           })
      .def("is_scored", detail::is_scored, Unlocked())
      .def("set_scored", detail::set_scored, Unlocked())
      .def("unscored_length", detail::unscored_length, Unlocked())
      .def("adopt_scores", detail::adopt_scores, Unlocked())
      .def(
          "close",
          [](Sequence& self) {
            detail::check_not_scoring();
            self.close();
          },
          Unlocked());

  nb::class_<Cache>(module, "Cache", nb::dynamic_attr())
      .def("__init__",
           [](Cache* self, const nb::dict& arguments) {
             new (self) Cache(cache_options_of(arguments));
           })
      .def("score_by", score_by)
      .def("sequence", &Cache::sequence)
      .def("attend", attend_many, "layer"_a, "sequences"_a, "q"_a.none(), "k"_a.none(),
           "v"_a.none(), "lengths"_a, "keywords"_a, "return_lse"_a, "out"_a.none())
      .def("stats", [](const Cache& self) {
        const Stats stats = without_lock([&] { return self.stats(); });
        return nb::make_tuple(stats.bytes, stats.reserved_bytes, stats.sequences);
      });
}

}  // namespace tightkv::python
