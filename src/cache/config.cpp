#include "cache/config.h"

#include <cmath>

#include "common/errors.h"
#include "formats/rotation.h"

namespace tightkv::detail {
namespace {

void resolve_layer(LayerOptions& layer, const CacheOptions& options, std::string_view where) {
  layer.value_dim = layer.value_dim.value_or(layer.head_dim);
  layer.value_format = layer.value_format.value_or(layer.format);
  layer.sinks = layer.sinks.value_or(layer.window ? 0 : 4);
  check_range("kv_heads", layer.kv_heads, 1, kMaxHeads, where);
  check_range("head_dim", layer.head_dim, 1, kMaxHeadDim, where);
  check_range("value_dim", *layer.value_dim, 1, kMaxHeadDim, where);
  if (layer.latent && layer.head_dim + *layer.value_dim > kMaxHeadDim) {
    refuse("a latent query", where,
           " has head_dim + value_dim = ", layer.head_dim + *layer.value_dim,
           " channels; use at most ", kMaxHeadDim,
           ", and count in head_dim only the channels beside the latent");
  }
  check_range("recent", layer.recent, 0, kMaxLength, where);
  check_range("sinks", *layer.sinks, 0, kMaxLength, where);
  if (layer.window) check_range("window", *layer.window, 1, kMaxLength, where);
  if (layer.rope) check_rope(*layer.rope, layer.head_dim, where);
  if (options.shift_sinks && layer.window && *layer.sinks != 0 && !layer.rope) {
    refuse("shift_sinks turns the sinks by the model's RoPE, but rope", where,
           " is not set; pass rope");
  }
  if (options.budget && !layer.window && *options.budget < *layer.sinks + layer.recent) {
    refuse("budget is ", *options.budget, ", below the ", *layer.sinks, " sinks plus ",
           layer.recent, " recent tokens", where, " that always stay; raise budget to ",
           *layer.sinks + layer.recent, ", or lower recent");
  }
}

LaneFormat lane_format(const LayerOptions& layer, DType dtype) {
  Format keys = layer.format;
  Format values = *layer.value_format;
  if (layer.latent) {
    // RoPE's few channels alone tell positions apart, and a rotation cannot spread their error.
    values = finer(keys, values);
    keys = finer(values, Format::kInt8);
  }
  return {SideFormat::of(layer.head_dim, keys), SideFormat::of(*layer.value_dim, values), dtype,
          layer.latent};
}

}  // namespace

void check_rope(const Rope& rope, int head_dim, std::string_view where) {
  if (2 * std::ssize(rope.inv_freq) > head_dim) {
    refuse("rope", where, " has ", rope.inv_freq.size(), " frequencies, but head_dim is ", head_dim,
           "; pass one for each pair of rotated channels, at most ", head_dim / 2);
  }
  for (const double frequency : rope.inv_freq) {
    if (!std::isfinite(frequency)) {
      refuse("rope", where, " has the frequency ", frequency, "; pass finite numbers");
    }
  }
}

CacheOptions resolve(CacheOptions options) {
  check_range("layers", std::ssize(options.layers), 1, kMaxLayers);
  static_cast<void>(name_of(options.dtype));
  if (options.threads) check_range("threads", *options.threads, 1, kMaxThreads);
  if (options.budget) check_range("budget", *options.budget, 1, kMaxLength);
  if (const double share = options.working_set.value_or(1); !(share > 0) || share > 1) {
    refuse("working_set is ", share,
           "; pass the share of a long context to read, above 0 and at most 1, such as 0.1");
  }
  if (!options.page_folder.empty() && !options.working_set) {
    refuse("page_folder takes the pages outside the working set, but there is none; pass ",
           "working_set too, such as 0.1");
  }
  if (options.page_folder.find('\0') != std::string::npos)
    refuse("page_folder has a null character; name a folder");
  if (std::ssize(options.identity) > kMaxIdentityBytes) {
    refuse("identity has ", options.identity.size(), " bytes, but at most ", kMaxIdentityBytes,
           " can be saved; use a shorter identity, such as a digest of this one");
  }
  if ((options.allocator.allocate == nullptr) != (options.allocator.deallocate == nullptr)) {
    refuse("the allocator has only one of allocate and deallocate; set both or neither");
  }
  bool any_window = false;
  for (std::size_t i = 0; i < options.layers.size(); ++i) {
    resolve_layer(options.layers[i], options, message(" of layer ", i));
    any_window = any_window || options.layers[i].window.has_value();
  }
  if (options.shift_sinks && !any_window) {
    refuse("shift_sinks places the sinks before the window, but no layer has one; pass window");
  }
  return options;
}

std::vector<LayerConfig> layer_configs(const CacheOptions& options) {
  std::vector<LayerConfig> configs;
  for (const LayerOptions& layer : options.layers) {
    const LaneFormat format = lane_format(layer, options.dtype);
    const double share = layer.window ? 1 : options.working_set.value_or(1);
    configs.push_back(
        {.index = static_cast<int>(configs.size()),
         .heads = layer.kv_heads,
         .format = format,
         .recent = layer.recent,
         .sinks = *layer.sinks,
         .window = layer.window.value_or(0),
         .rope = layer.rope,
         .shift_sinks = options.shift_sinks,
         .skip_values = options.skip_values && format.values.bits != 0,
         .scored = !options.policy && !layer.window,
         .working_set = share < 1 ? share : 0,
         // A budget bounds memory already, and reads every page again and again.
         .files_pages = share < 1 && !options.page_folder.empty() && !options.budget});
  }
  return configs;
}

}  // namespace tightkv::detail
