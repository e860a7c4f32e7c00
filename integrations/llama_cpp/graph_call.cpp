#include "graph_call.h"

#include <algorithm>
#include <atomic>
#include <cstring>
#include <deque>
#include <exception>
#include <map>
#include <utility>

#include "attention_node.h"
#include "cache_buffer.h"
#include "report.h"
#include "shift_nodes.h"

namespace tightkv::llama {
namespace {

/// Makes a node call a function instead, for as long as this lives.
class Substitution {
 public:
  Substitution(const ggml::Host& host, ggml::Tensor& node, const ggml::CustomParams& params)
      : node_(node), op_(std::exchange(node.op, host.ops.custom)), params_(node.op_params) {
    std::memcpy(node.op_params.data(), &params, sizeof(params));
  }

  ~Substitution() {
    node_.op = op_;
    node_.op_params = params_;
  }

  Substitution(const Substitution&) = delete;
  Substitution& operator=(const Substitution&) = delete;

 private:
  ggml::Tensor& node_;
  int op_;
  decltype(ggml::Tensor::op_params) params_;
};

class GraphCall {
 public:
  GraphCall(const ggml::Host& host, Compute stock, ggml::Backend* backend, ggml::Graph* graph)
      : host_(host),
        stock_(stock),
        backend_(backend),
        nodes_(host.graph_nodes(graph), host.graph_n_nodes(graph)) {}

  ~GraphCall() {
    for (auto& [takeover, use] : uses_) {
      if (!succeeded_ && use.cache != nullptr) takeover->rounds.fail(*use.cache);
    }
  }

  GraphCall(const GraphCall&) = delete;
  GraphCall& operator=(const GraphCall&) = delete;

  void prepare() {
    for (ggml::Tensor* node : nodes_) note(*node);
    for (auto& [takeover, use] : uses_) {
      use.lock = std::unique_lock(takeover->mutex);
      use.cache = takeover->cache();
      if (use.cache == nullptr) continue;
      try {
        follow(*takeover, use);
      } catch (const Unservable& refusal) {
        use.attentions.clear();
        takeover->leave(refusal.what());
        use.cache = nullptr;
      }
    }
  }

  /// Rethrows what a node has thrown.
  void finish() {
    if (failure_) std::rethrow_exception(failure_);
    for (auto& [takeover, use] : uses_) {
      if (use.shift) use.cache->shift(use.shift->shift());
      takeover->announce();
    }
    succeeded_ = true;
  }

 private:
  struct Attention {
    Attention(GraphCall& graph_call, Team& own_team, CellCache& own_cache,
              const AttentionNode& parsed, MaskId mask_id, ggml::Tensor& original)
        : call(graph_call),
          team(own_team),
          cache(own_cache),
          node(parsed),
          mask(mask_id),
          substitution(call.host_, original, {&Attention::run, ggml::kAllThreads, this}) {}

    /// Every thread of ggml comes here.
    static void run(ggml::Tensor* result, int thread, int threads, void* argument) {
      Attention& self = *static_cast<Attention*>(argument);
      self.team.join(thread, threads, self.finished, self.call.failure_, [&] {
        if (!self.call.failure_) self.node.attend(self.cache, self.mask, threads);
      });
      // ggml goes on to the end, and some of its operations abort on stray numbers.
      if (thread == 0 && self.call.failure_)
        std::memset(result->data, 0, self.call.host_.nbytes(result));
    }

    GraphCall& call;
    Team& team;
    CellCache& cache;
    AttentionNode node;
    MaskId mask;
    Substitution substitution;
    std::atomic<bool> finished{false};
  };

  /// What the graph does with one cache.
  struct Use {
    std::unique_lock<std::mutex> lock;
    CellCache* cache = nullptr;
    std::vector<ggml::Tensor*> nodes;
    std::deque<Attention> attentions;
    std::optional<ShiftNodes> shift;
    std::deque<Substitution> skipped;
  };

  void note(ggml::Tensor& node) {
    const ggml::Ops& ops = host_.ops;
    if (node.op == ops.none || std::count(ops.views.begin(), ops.views.end(), node.op) != 0) return;
    const auto note_use = [&](const ggml::Tensor* tensor) {
      const Takeover::Member* member = member_of(tensor);
      if (member == nullptr) return;
      std::vector<ggml::Tensor*>& nodes = uses_[member->owner].nodes;
      if (nodes.empty() || nodes.back() != &node) nodes.push_back(&node);
    };
    note_use(&node);
    for (const ggml::Tensor* source : node.src) note_use(source);
  }

  [[nodiscard]] bool is_write(const ggml::Tensor& node) const {
    return node.op == host_.ops.set_rows && member_of(node.src[ggml::kNewRows]) == nullptr;
  }

  void follow(Takeover& takeover, Use& use) {
    CellCache& cache = *use.cache;
    Rounds& rounds = takeover.rounds;
    rounds.start_piece();
    use.shift = ShiftNodes::parse(host_, cache, use.nodes,
                                  [&](ggml::Graph* graph) { return stock_(backend_, graph); });
    if (use.shift) {
      for (ggml::Tensor* node : use.nodes) {
        use.skipped.emplace_back(
            host_, *node, ggml::CustomParams{[](ggml::Tensor*, int, int, void*) {}, 1, nullptr});
      }
      return;
    }

    // Nodes that tightkv computes would take the rows away from under the others.
    const ggml::Tensor* unknown = nullptr;
    for (const ggml::Tensor* node : use.nodes) {
      if (node->op == host_.ops.mul_mat) throw flash_attention_is_off();
      if (node->op != host_.ops.attention && !is_write(*node)) unknown = node;
    }
    if (unknown != nullptr) return rounds.expose(cache, host_.op_name(unknown->op));

    for (ggml::Tensor* node : use.nodes) {
      if (is_write(*node)) {
        rounds.write(cache, host_, *node, member_of(node)->part);
        continue;
      }
      const AttentionNode attention(*node);
      if (const auto mask = rounds.attend(cache, host_, attention, nodes_)) {
        use.attentions.emplace_back(*this, takeover.team, cache, attention, *mask, *node);
      }
    }
    if (!cache.planned()) use.attentions.clear();
  }

  const ggml::Host& host_;
  Compute stock_;
  ggml::Backend* backend_;
  std::span<ggml::Tensor* const> nodes_;
  std::map<Takeover*, Use> uses_;  // So they are always locked in the same order.
  std::exception_ptr failure_;
  bool succeeded_ = false;
};

/// If a shift of the keys fails, llama.cpp decodes all the same. With no tokens, that fails too.
void lose_unshifted_tokens(const ggml::Host& host, ggml::Graph* graph) noexcept {
  for (const ggml::Tensor* node : std::span(host.graph_nodes(graph), host.graph_n_nodes(graph))) {
    const Takeover::Member* member = member_of(node->src[0]);
    if (member == nullptr || node->op != host.ops.rope) continue;
    const std::lock_guard lock(member->owner->mutex);
    member->owner->forget_everything();
  }
}

}  // namespace

ggml::Status compute_graph(const ggml::Host& host, Compute stock, ggml::Backend* backend,
                           ggml::Graph* graph) try {
  GraphCall call(host, stock, backend, graph);
  call.prepare();
  const ggml::Status status = stock(backend, graph);
  if (status == ggml::kSuccess) call.finish();
  return status;
} catch (const std::exception& failure) {
  report({"this decode fails: ", explain(failure)});
  lose_unshifted_tokens(host, graph);
  return dynamic_cast<const std::bad_alloc*>(&failure) != nullptr ? ggml::kAllocFailed
                                                                  : ggml::kFailed;
}

}  // namespace tightkv::llama
