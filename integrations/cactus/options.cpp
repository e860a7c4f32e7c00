#include "cactus/options.h"

#include "common/errors.h"
#include "common/limits.h"

namespace tightkv::detail {
namespace {

void check_sharing(const std::vector<cactus::Layer>& layers, std::size_t index) {
  const cactus::Layer& layer = layers[index];
  if (!layer.shares) return;
  const int source = *layer.shares;
  if (source < 0 || source >= std::ssize(layers) || !holds_rows(layers[source])) {
    refuse("layer ", index, " shares layer ", source, ", which holds no rows; name one that does");
  }
  if (holds_rows(layer) || layer.window) {
    refuse("layer ", index, " shares the rows of layer ", source,
           ", but has sizes or a window of its own; leave them unset");
  }
}

std::optional<std::int64_t> core_window(std::int64_t window, std::int64_t sinks) {
  if (window == 0) return std::nullopt;
  if (window <= sinks || window >= kMaxLength) {
    refuse("window is ", window, ", but it counts the ", sinks, " sinks; use ", sinks + 1, " to ",
           kMaxLength - 1, ", or 0 for no limit");
  }
  // The core's window leaves out the sinks, and counts the query's own row, which is not yet held.
  return window - sinks + 1;
}

}  // namespace

CacheOptions core_options(const cactus::Options& options) {
  using cactus::Precision;
  if (options.precision != Precision::kInt8 && options.precision != Precision::kFloat16) {
    refuse("precision is ", static_cast<int>(options.precision), "; use kInt8 or kFloat16");
  }
  if (options.sinks < 0 || options.sinks >= kMaxLength) {
    refuse("sinks is ", options.sinks, "; use 0 to ", kMaxLength - 1);
  }
  CacheOptions core{.policy = Policy{.name = "keydiff"},  // It tracks nothing.
                    .threads = options.threads,
                    .allocator = options.allocator,
                    .parallel_for = options.parallel_for};
  for (std::size_t i = 0; i < options.layers.size(); ++i) {
    const cactus::Layer& layer = options.layers[i];
    check_sharing(options.layers, i);
    if (!holds_rows(layer)) continue;
    core.layers.push_back(
        {.kv_heads = layer.kv_heads,
         .head_dim = layer.head_dim,
         .format = options.precision == Precision::kInt8 ? Format::kInt8 : Format::kExact,
         .recent = 0,
         .sinks = options.sinks,
         .window = core_window(layer.window.value_or(options.window), options.sinks),
         .rope = Rope::none()});  // Keys keep the positions they came with.
  }
  return core;
}

}  // namespace tightkv::detail
