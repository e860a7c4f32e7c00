#include "store/identity.h"

#include <algorithm>
#include <set>
#include <string_view>
#include <unordered_map>

#include "common/errors.h"
#include "store/devices.h"

namespace tightkv::llama {
namespace {

using detail::Digest;
using detail::digest_of;
using detail::digest_of_text;

constexpr std::size_t kBytesReadAtOnce = 1 << 22;

Digest digest_of_memory(const ggml::Host& host, const ggml::Tensor& tensor,
                        const BufferWatch& watch) {
  // Weights that the CPU has rearranged cannot be read back, and differ with the CPU.
  const bool rearranged = watch.stock.get == nullptr;
  const bool at_hand = rearranged || host.backend_buffer_is_host(tensor.buffer);
  if (rearranged && !std::string_view(host.backend_buffer_name(tensor.buffer)).starts_with("CPU") &&
      std::string_view(host.backend_buffer_name(tensor.buffer)) != "AMX")
    throw Unservable(detail::message("the weights in ", host.backend_buffer_name(tensor.buffer),
                                     " cannot be read"));
  Digest sum = rearranged ? digest_of_text(host.backend_buffer_name(tensor.buffer)) : Digest{};
  std::vector<std::byte> room;
  for (std::size_t offset = 0, size = host.nbytes(&tensor); offset < size;
       offset += kBytesReadAtOnce) {
    std::span<const std::byte> bytes(static_cast<const std::byte*>(tensor.data) + offset,
                                     std::min(kBytesReadAtOnce, size - offset));
    if (!at_hand) {
      room.resize(bytes.size());
      watch.stock.get(tensor.buffer, &tensor, room.data(), offset, room.size());
      bytes = room;
    }
    sum = digest_of(sum, digest(bytes));
  }
  return sum;
}

class GraphHasher {
  using Tensor = ggml::Tensor;

 public:
  GraphHasher(const ggml::Host& host, const Anatomy& graph, Identity& identity)
      : host_(host), graph_(graph), identity_(identity) {
    for (const Tensor* node : graph.nodes) {
      if (host.computes(*node)) marks_[node] = mark_of_node(*node);
    }
  }

  /// In any order, since back ends choose their own.
  [[nodiscard]] Digest of_caches() const {
    std::set<Digest> all = weights_;
    for (const RowWrite& write : graph_.writes)
      all.insert(
          digest_of(digest_of_text(write.tensor->name.data()), marks_.at(write.node).digest));
    for (const Tensor* node : graph_.changes) {
      if (node->op == host_.ops.copy && !marks_.at(node).moves_states)
        all.insert(digest_of(digest_of_text(node->view_src->name.data()), marks_.at(node).digest));
    }
    const std::vector<Digest> sorted(all.begin(), all.end());
    return digest(std::as_bytes(std::span(sorted)));
  }

  [[nodiscard]] std::optional<Digest> of_outputs() const {
    Digest sum{};
    for (const Tensor* output : graph_.outputs) {
      if (marks_.at(output).has_other_inputs) return std::nullopt;
      sum = digest_of(sum, marks_.at(output).digest, output->ne);
    }
    return sum;
  }

 private:
  struct Mark {
    Digest digest{};
    bool has_other_inputs = false;
    bool moves_states = false;
  };

  Mark mark_of_node(const Tensor& node) {
    const std::string_view op = host_.op_name(node.op);
    // Whether a graph has these may depend on the size of its batch.
    if (op == "CONT" || op == "CPY" || op == "DUP") return mark_of(original_source(node, 0));
    auto params = node.op_params;
    std::size_t sources = node.src.size();
    if (node.op == host_.ops.attention) {
      std::fill(params.begin() + offsetof(ggml::AttentionParams, precision) / sizeof(std::int32_t),
                params.end(), 0);
      sources = ggml::kCellLists;
    }
    Mark mark{digest_of(digest_of_text(op), params)};
    for (std::size_t i = 0; i < sources; ++i) {
      if (node.src[i] == nullptr) continue;
      const Mark from = mark_of(original_source(node, i));
      mark.digest = digest_of(mark.digest, i, from.digest);
      mark.has_other_inputs = mark.has_other_inputs || from.has_other_inputs;
    }
    mark.moves_states = node.op == host_.ops.get_rows &&
                        what_is_in(*viewed(host_, original_source(node, 0))) == Holds::kState;
    return mark;
  }

  Mark mark_of(const Tensor* view) {
    const Tensor& tensor = *viewed(host_, view);
    if (const auto found = marks_.find(&tensor); found != marks_.end()) return found->second;
    if (what_is_in(tensor) != Holds::kNothing) return {digest_of_text(tensor.name.data())};
    if (is_input(host_, tensor)) return {{}, !is_known(&tensor)};
    const Digest weights = digest_of_weights(tensor);
    weights_.insert(weights);
    return marks_[&tensor] = {weights};
  }

  [[nodiscard]] bool is_known(const Tensor* input) const {
    const auto is_of_group = [&](const CellGroup& group) {
      return input == group.mask || input == group.lists;
    };
    return input == graph_.recurrence.sources ||
           std::count(graph_.picks.begin(), graph_.picks.end(), input) != 0 ||
           std::any_of(graph_.token_inputs.begin(), graph_.token_inputs.end(),
                       [&](const TokenInput& each) { return each.tensor == input; }) ||
           std::any_of(graph_.groups.begin(), graph_.groups.end(), is_of_group) ||
           std::string_view(input->name.data()).ends_with("_rot");
  }

  Digest digest_of_weights(const Tensor& tensor) {
    const std::string_view name = tensor.name.data();
    const bool of_adapter = name.find(".lora_") != std::string_view::npos;
    const bool of_model =
        host_.backend_buffer_get_usage(tensor.buffer) == ggml::kHoldsWeights && !of_adapter;
    const bool is_control_vector = host_.nelements(&tensor) == tensor.ne[0];
    if (!of_model && !of_adapter && !is_control_vector)
      throw Unservable(
          detail::message("the graph reads ", name, ", which another model may write"));
    BufferWatch& watch = watch_of(tensor.buffer);
    const std::lock_guard lock(watch.weights_mutex);
    BufferWatch::Weights& weights = watch.weights;
    if (of_model && !weights.files.empty() && !weights.of_files) {
      weights.of_files = digest_of_files(weights.files, *graph_.store);
      if (!weights.of_files) weights.files.clear();
    }
    const bool by_files = of_model && weights.of_files && !name.starts_with("cache_");
    if (by_files) identity_.files = weights.files;
    if (!weights.digests.contains(&tensor)) {
      const Digest bytes = by_files ? digest_of(*weights.of_files, digest_of_text(name))
                                    : digest_of_memory(host_, tensor, watch);
      weights.digests[&tensor] = digest_of(bytes, tensor.type, tensor.ne);
    }
    return weights.digests[&tensor];
  }

  const ggml::Host& host_;
  const Anatomy& graph_;
  Identity& identity_;
  std::unordered_map<const Tensor*, Mark> marks_;
  std::set<Digest> weights_;
};

}  // namespace

Identity::Identity(const ggml::Host& host, const Anatomy& graph) {
  const GraphHasher hasher(host, graph, *this);
  of_caches = hasher.of_caches();
  of_outputs = hasher.of_outputs();
}

std::vector<Digest> digests_of_tokens(const ggml::Host& host, const Anatomy& graph,
                                      const Digest& identity) {
  std::vector<Digest> digests(graph.tokens, identity);
  for (const auto& [tensor, role] : graph.token_inputs) {
    const std::span bytes(static_cast<const std::byte*>(tensor->data), host.nbytes(tensor));
    // Positions may have several sections, and an id may be the same for all tokens.
    const std::size_t share =
        role == TokenInput::kNumbers ? bytes.size() / digests.size() : sizeof(std::int32_t);
    for (std::size_t row = 0; row < digests.size(); ++row) {
      for (std::size_t at = row * share % bytes.size(); at < bytes.size();
           at += share * digests.size())
        digests[row] = digest_of(digests[row], role, digest(bytes.subspan(at, share)));
    }
  }
  return digests;
}

}  // namespace tightkv::llama
