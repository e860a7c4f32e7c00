#include "storage/prefix/part.h"

#include <set>

namespace tightkv::detail {

Steps::Steps(std::span<const LayerConfig> layers) {
  // Layers whose pages end elsewhere are copied instead of shared, so follow one that keeps all.
  const auto unwindowed = [](const LayerConfig& layer) { return layer.window == 0; };
  const auto found = std::find_if(layers.begin(), layers.end(), unwindowed);
  const std::int64_t sinks = (found != layers.end() ? *found : layers.front()).sinks;
  first_end = sinks % kPageTokens != 0 ? sinks % kPageTokens : kPageTokens;

  std::set<std::int64_t> distinct{0};
  for (const LayerConfig& layer : layers) {
    distinct.insert(layer.window);
    if (layer.format.seals()) recent = std::max(recent, layer.recent);
  }
  windows.assign(distinct.begin(), distinct.end());
}

}  // namespace tightkv::detail
