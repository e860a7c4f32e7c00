#include "store/study.h"

#include <algorithm>
#include <list>

#include "store/devices.h"

namespace tightkv::llama {
namespace {

/// A model and its draft, each with outputs and without.
constexpr std::size_t kStudiesKept = 4;

/// How far a shift moves each cell. It is empty unless the cells that stay keep their keys, which
/// they do not under YaRN.
std::span<const std::int32_t> moves_of(const ggml::Host& host, const ggml::Tensor& node) {
  if (node.op != host.ops.rope) return {};
  const auto params = ggml::params_of<ggml::RopeParams>(node);
  const ggml::Tensor& distances = *original_source(node, ggml::kPositions);
  const ggml::Tensor& keys = ggml::root_of(node);
  if (params.extrapolation != 0 || params.stretch != 1 || !is_input(host, distances) ||
      !host.backend_buffer_is_host(distances.buffer) || distances.ne[0] != keys.ne[1] * keys.ne[2])
    return {};
  return {static_cast<const std::int32_t*>(distances.data),
          static_cast<std::size_t>(distances.ne[0])};
}

}  // namespace

Study::Study(const ggml::Host& host, std::span<ggml::Tensor* const> nodes) : anatomy(host, nodes) {
  try {
    if (anatomy.storable()) identity.emplace(host, anatomy);
  } catch (const Unservable& cause) {
    anatomy.unknown = cause.what();
  }
}

std::shared_ptr<const Study> study_of(const ggml::Host& host,
                                      std::span<ggml::Tensor* const> nodes) {
  thread_local std::list<std::pair<detail::Digest, std::shared_ptr<const Study>>> kept;
  std::vector<detail::Digest> digests{
      detail::digest_of(buffers_epoch(), reinterpret_cast<std::uintptr_t>(nodes.data()))};
  digests.reserve(nodes.size() + 1);
  for (const ggml::Tensor* node : nodes)
    digests.push_back(
        digest({reinterpret_cast<const std::byte*>(node), offsetof(ggml::Tensor, name)}));
  const detail::Digest key = digest(std::as_bytes(std::span(digests)));
  const auto found =
      std::find_if(kept.begin(), kept.end(), [&](const auto& each) { return each.first == key; });
  if (found != kept.end()) {
    kept.splice(kept.begin(), kept, found);
  } else {
    kept.emplace_front(key, std::make_shared<const Study>(host, nodes));
    if (kept.size() > kStudiesKept) kept.pop_back();
  }
  return kept.front().second;
}

void forget_what_changes(const ggml::Host& host, const Anatomy& graph) noexcept try {
  const void* last = nullptr;
  for (const ggml::Tensor* node : graph.changes) {
    CellNames& names = watch_of(ggml::root_of(*node).buffer).cache.names;
    const std::span<const std::int32_t> moves = moves_of(host, *node);
    if (moves.empty()) names.forget_all();
    if (std::exchange(last, &names) == &names) continue;
    for (Cell cell = 0; cell < std::ssize(moves); ++cell) {
      if (moves[cell] != 0) names.forget(cell);
    }
  }
} catch (const std::exception&) {
  for (BufferWatch* watch : graph.changed) watch->cache.names.forget_all();
}

}  // namespace tightkv::llama
