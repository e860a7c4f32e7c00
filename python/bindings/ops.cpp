#include "tightkv/ops.h"

#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string_view.h>

#include <vector>

#include "arrays.h"
#include "bindings.h"
#include "interpreter.h"

namespace tightkv::python {
namespace {

using Floats = nb::ndarray<const float, nb::ndim<1>, nb::c_contig, nb::device::cpu>;

/// Reads the arrays of a call, and keeps them alive until it ends.
class Arguments {
 public:
  ops::Array in(const char* name, nb::handle object) { return add(name, object, Use::kRead); }
  ops::MutableArray out(const char* name, nb::handle object) {
    return add(name, object, Use::kWrite);
  }

  std::optional<ops::Array> optional_in(const char* name, nb::handle object) {
    return object.is_none() ? std::nullopt : std::optional(in(name, object));
  }

  std::optional<ops::MutableArray> optional_out(const char* name, nb::handle object) {
    return object.is_none() ? std::nullopt : std::optional(out(name, object));
  }

  std::vector<ops::MutableArray> outs(const char* name, const nb::list& objects) {
    std::vector<ops::MutableArray> views;
    for (const nb::handle object : objects) views.push_back(out(name, object));
    return views;
  }

 private:
  using Use = Array::Use;

  ops::MutableArray add(const char* name, nb::handle object, Use use) {
    return arrays_.emplace_back(name, object, use, Array::Kind::kAny).view();
  }

  std::vector<Array> arrays_;
};

/// Releases the interpreter's lock once the arguments have been read.
template <class Operation, class... Given>
void run(Operation operation, const Given&... given) {
  const WithoutLock unlocked;
  operation(given..., ops::Threads{});
}

void reshape_and_cache_flash(nb::handle key, nb::handle value, nb::handle key_cache,
                             nb::handle value_cache, nb::handle slot_mapping,
                             std::string_view kv_cache_dtype, nb::handle k_scale,
                             nb::handle v_scale) {
  Arguments a;
  run(ops::reshape_and_cache_flash, a.in("key", key), a.in("value", value),
      a.out("key_cache", key_cache), a.out("value_cache", value_cache),
      a.in("slot_mapping", slot_mapping), kv_cache_dtype, a.in("k_scale", k_scale),
      a.in("v_scale", v_scale));
}

void paged_attention(nb::handle query, nb::handle key_cache, nb::handle value_cache,
                     nb::handle cu_seqlens_q, nb::handle seqused_k, nb::handle block_table,
                     nb::handle out, std::string_view kv_cache_dtype, nb::handle k_scale,
                     nb::handle v_scale, std::optional<float> scale, std::optional<float> softcap,
                     const std::optional<Floats>& sink_logits, std::optional<std::int64_t> window,
                     bool causal, nb::handle lse) {
  Arguments a;
  ops::PagedAttentionOptions options{.kv_cache_dtype = kv_cache_dtype,
                                     .k_scale = a.optional_in("k_scale", k_scale),
                                     .v_scale = a.optional_in("v_scale", v_scale),
                                     .scale = scale,
                                     .softcap = softcap,
                                     .window = window,
                                     .causal = causal,
                                     .lse = a.optional_out("lse", lse)};
  if (sink_logits) options.sink_logits = {sink_logits->data(), sink_logits->size()};
  run(ops::paged_attention, a.in("query", query), a.in("key_cache", key_cache),
      a.in("value_cache", value_cache), a.in("cu_seqlens_q", cu_seqlens_q),
      a.in("seqused_k", seqused_k), a.in("block_table", block_table), a.out("out", out), options);
}

void merge_attn_states(nb::handle output, nb::handle output_lse, nb::handle prefix_output,
                       nb::handle prefix_lse, nb::handle suffix_output, nb::handle suffix_lse,
                       std::optional<std::int64_t> prefill_tokens_with_context,
                       std::optional<float> output_scale) {
  Arguments a;
  run(ops::merge_attn_states, a.out("output", output), a.optional_out("output_lse", output_lse),
      a.in("prefix_output", prefix_output), a.in("prefix_lse", prefix_lse),
      a.in("suffix_output", suffix_output), a.in("suffix_lse", suffix_lse),
      ops::MergeOptions{prefill_tokens_with_context, output_scale});
}

void copy_blocks(const nb::list& key_caches, const nb::list& value_caches,
                 nb::handle block_mapping) {
  Arguments a;
  run(ops::copy_blocks, a.outs("key_caches", key_caches), a.outs("value_caches", value_caches),
      a.in("block_mapping", block_mapping));
}

void update_cache(nb::handle value, nb::handle cache, std::int64_t start_pos, nb::handle indices) {
  Arguments a;
  run(ops::update_cache, a.in("value", value), a.out("cache", cache), start_pos,
      a.optional_in("indices", indices));
}

void quantize_int8(nb::handle x, int group, nb::handle codes, nb::handle scales,
                   nb::handle zero_points) {
  Arguments a;
  run(ops::quantize_int8, a.in("x", x), group, a.out("codes", codes), a.out("scales", scales),
      a.optional_out("zero_points", zero_points));
}

void dequantize_int8(nb::handle codes, int group, nb::handle scales, nb::handle zero_points,
                     nb::handle out) {
  Arguments a;
  run(ops::dequantize_int8, a.in("codes", codes), group, a.in("scales", scales),
      a.optional_in("zero_points", zero_points), a.out("out", out));
}

/// Lets None through, so that the message about it is ours.
template <class Function, std::size_t... kIndex>
void define(nb::module_& module, const char* name, Function function,
            std::index_sequence<kIndex...> /*arguments*/) {
  module.def(name, function, (static_cast<void>(kIndex), nb::arg().none())...);
}

template <class... Parameters>
void define(nb::module_& module, const char* name, void (*function)(Parameters...)) {
  define(module, name, function, std::index_sequence_for<Parameters...>());
}

}  // namespace

void bind_ops(nb::module_& module) {
  define(module, "reshape_and_cache_flash", reshape_and_cache_flash);
  define(module, "paged_attention", paged_attention);
  define(module, "merge_attn_states", merge_attn_states);
  define(module, "copy_blocks", copy_blocks);
  define(module, "update_cache", update_cache);
  define(module, "quantize_int8", quantize_int8);
  define(module, "dequantize_int8", dequantize_int8);
}

}  // namespace tightkv::python
