#include "ops/rows.h"
#include "tightkv/ops.h"
#include "vllm/kv_cache_dtype.h"
#include "vllm/pools.h"

namespace tightkv {

using namespace detail;

namespace {

/// The keys or the values of a call.
struct Stream {
  std::string_view name;
  std::string_view pool_name;
  std::string_view scales_name;
  Array tokens;
  MutableArray pool;
  Array scales;
};

class PagedWrite {
 public:
  /// Checks all that can be checked without reading any data.
  PagedWrite(const Array& key, const Array& value, const MutableArray& key_cache,
             const MutableArray& value_cache, const Array& slot_mapping,
             std::string_view kv_cache_dtype, const Array& k_scale, const Array& v_scale,
             const ops::Threads& threads)
      : streams_{{{"key", "key_cache", "k_scale", key, key_cache, k_scale},
                  {"value", "value_cache", "v_scale", value, value_cache, v_scale}}},
        slot_mapping_(slot_mapping),
        float8_(float8_of(kv_cache_dtype)),
        executor_(executor_of(threads)) {
    check_pools(key_cache, value_cache, kv_cache_dtype);
    check_array("slot_mapping", slot_mapping, {{kAnySize}, "[tokens]"});
    check_element("slot_mapping", slot_mapping, kIndices);
    for (Stream& stream : streams_) {
      check_layout(stream);
      stream.scales = scales_for(stream.scales);
    }
    if (key_cache.data == value_cache.data && count_of(key_cache) != 0) {
      refuse("key_cache and value_cache are the same memory; pass a pool for each");
    }
  }

  void run() const {
    Scratch scratch;
    const std::span<const std::int64_t> slots = read_slots(scratch);
    for (const Stream& stream : streams_) check_data(stream, slots);

    // A slot belongs to one stripe, which writes it in order, so the last of equal slots wins.
    const MutableArray& pool = streams_[0].pool;
    const bool threaded =
        std::ssize(slots) * pool.shape[2] * pool.shape[3] >= kElementsWorthThreads;
    const auto stripes = static_cast<std::int64_t>(threaded ? executor_.stripes(2) : 1);
    executor_.run_if(threaded, 2 * stripes, [&](std::int64_t task) {
      for (std::int64_t token = 0; token < std::ssize(slots); ++token) {
        if (slots[token] < 0 || stripe_of(slots[token], stripes) != task % stripes) continue;
        write(streams_[task / stripes], token, slots[token]);
      }
    });
  }

 private:
  void check_layout(const Stream& stream) const {
    check_destination(stream.pool_name, stream.pool, any_pool());
    check_array(stream.name, stream.tokens,
                {{kAnySize, stream.pool.shape[2], stream.pool.shape[3]}, "[tokens, heads, dim]"});
    check_element(stream.name, stream.tokens, kFloats);
    if (stream.tokens.shape[0] < slot_mapping_.shape[0]) {
      refuse(stream.name, " has ", stream.tokens.shape[0], " tokens, but slot_mapping has ",
             slot_mapping_.shape[0], "; pass a token for each slot");
    }
    check_scales_layout(stream.scales_name, stream.scales, stream.pool.shape[2]);
    for (const Stream& other : streams_) {
      check_apart(stream.name, stream.tokens, other.pool_name, other.pool);
    }
  }

  [[nodiscard]] std::span<std::int64_t> read_slots(Scratch& scratch) const {
    const std::int64_t capacity = streams_[0].pool.shape[0] * streams_[0].pool.shape[1];
    const std::span<std::int64_t> slots = scratch.span<std::int64_t>(slot_mapping_.shape[0]);
    for (std::int64_t i = 0; i < std::ssize(slots); ++i) {
      slots[i] = index_at(slot_mapping_, i);
      if (slots[i] >= capacity) {
        refuse("slot_mapping[", i, "] is ", slots[i], ", but the pools have ", capacity,
               " slots; use one below that, or a negative one to skip the token");
      }
    }
    return slots;
  }

  void check_data(const Stream& stream, std::span<const std::int64_t> slots) const {
    if (float8_) check_scale_values(stream.scales_name, stream.scales);
    if (!narrows(stream.tokens.element, stream.pool.element)) return;
    for (std::int64_t token = 0; token < std::ssize(slots); ++token) {
      if (slots[token] < 0) continue;
      check_fits(kernels_, stream.name, part_of(stream.tokens, token), stream.pool.element);
    }
  }

  void write(const Stream& stream, std::int64_t token, std::int64_t slot) const {
    const std::int64_t page_size = stream.pool.shape[1];
    const Array from = part_of(stream.tokens, token);
    const MutableArray to = part_of(stream.pool, slot / page_size, slot % page_size);
    if (!float8_) return copy_values(kernels_, from, to);
    FloatRow row;
    for (std::int64_t head = 0; head < to.shape[0]; ++head) {
      row.load(kernels_, part_of(from, head));
      kernels_.engines->store_float8(row.values.data(), static_cast<int>(to.shape[1]),
                                     scale_of(stream.scales, head), float8_type(*float8_),
                                     address_of(to, head));
    }
  }

  std::array<Stream, 2> streams_;
  Array slot_mapping_;
  std::optional<Element> float8_;
  Executor executor_;
  const Kernels& kernels_ = active_kernels();
};

}  // namespace

namespace ops {

void reshape_and_cache_flash(const Array& key, const Array& value, const MutableArray& key_cache,
                             const MutableArray& value_cache, const Array& slot_mapping,
                             std::string_view kv_cache_dtype, const Array& k_scale,
                             const Array& v_scale, const Threads& threads) {
  PagedWrite(key, value, key_cache, value_cache, slot_mapping, kv_cache_dtype, k_scale, v_scale,
             threads)
      .run();
}

ReshapeAndCacheFlash::ReshapeAndCacheFlash(const Array& key, const Array& value,
                                           const Array& slot_mapping, const Array& k_scale,
                                           const Array& v_scale, std::string_view kv_cache_dtype,
                                           const MutableArray& key_cache,
                                           const MutableArray& value_cache, const Threads& threads)
    : layouts_{key, value, slot_mapping, k_scale, v_scale, key_cache, value_cache},
      kv_cache_dtype_(kv_cache_dtype),
      threads_(threads) {
  const PagedWrite checked(key, value, key_cache, value_cache, slot_mapping, kv_cache_dtype,
                           k_scale, v_scale, threads);
}

void ReshapeAndCacheFlash::operator()(const Array& key, const Array& value,
                                      const Array& slot_mapping, const Array& k_scale,
                                      const Array& v_scale, std::string_view kv_cache_dtype,
                                      const MutableArray& key_cache,
                                      const MutableArray& value_cache) const {
  constexpr std::array kNames{"key",     "value",     "slot_mapping", "k_scale",
                              "v_scale", "key_cache", "value_cache"};
  const decltype(layouts_) given{key,     value,     slot_mapping, k_scale,
                                 v_scale, key_cache, value_cache};
  for (std::size_t i = 0; i < given.size(); ++i) {
    if (!same_layout(layouts_[i], given[i])) {
      refuse(kNames[i], " is ", describe(given[i]), ", but the operator was made for ",
             describe(layouts_[i]), "; make one for each layout");
    }
  }
  if (kv_cache_dtype != kv_cache_dtype_) {
    refuse("kv_cache_dtype is \"", kv_cache_dtype, "\", but the operator was made for \"",
           kv_cache_dtype_, "\"; make one for each");
  }
  reshape_and_cache_flash(key, value, key_cache, value_cache, slot_mapping, kv_cache_dtype, k_scale,
                          v_scale, threads_);
}

}  // namespace ops
}  // namespace tightkv
