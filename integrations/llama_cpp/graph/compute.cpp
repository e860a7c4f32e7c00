#include "graph/compute.h"

#include <algorithm>
#include <atomic>
#include <cstring>
#include <deque>
#include <exception>
#include <functional>
#include <map>
#include <utility>

#include "buffer/hooks.h"
#include "common/executor.h"
#include "graph/inputs.h"
#include "graph/shift_nodes.h"
#include "plugin/messages.h"

namespace tightkv::llama {
namespace {

/// Makes a node call a function instead, or do nothing, for as long as this lives.
class Substitution {
 public:
  Substitution(const ggml::Host& host, ggml::Tensor& node)
      : node_(node), op_(std::exchange(node.op, host.ops.none)), params_(node.op_params) {}

  Substitution(const ggml::Host& host, ggml::Tensor& node, const ggml::CustomParams& params)
      : Substitution(host, node) {
    node.op = host.ops.custom;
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

/// A node that tightkv computes. The first thread does its work, and the others help.
class OwnNode {
 public:
  using Work = std::function<void(int threads)>;

  OwnNode(const ggml::Host& host, ggml::Tensor& node, Team& team, std::exception_ptr& failure,
          Work work)
      : team_(team),
        failure_(failure),
        work_(std::move(work)),
        result_bytes_(member_of(&node) == nullptr ? host.nbytes(&node) : 0),
        substitution_(host, node, {&OwnNode::run, ggml::kAllThreads, this}) {}

 private:
  static void run(ggml::Tensor* result, int thread, int threads, void* argument) {
    OwnNode& self = *static_cast<OwnNode*>(argument);
    self.team_.join(thread, threads, self.finished_, self.failure_, [&] {
      if (!self.failure_) self.work_(threads);
    });
    // ggml goes on to the end, and some of its operations abort on stray numbers.
    if (thread == 0 && self.failure_) std::memset(result->data, 0, self.result_bytes_);
  }

  Team& team_;
  std::exception_ptr& failure_;
  Work work_;
  std::size_t result_bytes_;
  Substitution substitution_;
  std::atomic<bool> finished_{false};
};

/// Calls `visit(member)` for the node's result and each of its sources that is in a cache.
template <class Visit>
void for_each_member(const ggml::Tensor& node, const Visit& visit) {
  if (const CacheBuffer::Member* member = member_of(&node)) visit(*member);
  for (const ggml::Tensor* source : node.src) {
    if (const CacheBuffer::Member* member = member_of(source)) visit(*member);
  }
}

/// What one piece of a graph does with one cache, which is locked meanwhile.
class CacheUse {
 public:
  CacheUse(const ggml::Host& host, CacheBuffer& buffer, std::span<ggml::Tensor* const> piece,
           Wanted wanted, std::exception_ptr& failure)
      : host_(host), buffer_(buffer), piece_(piece), wanted_(wanted), failure_(failure) {}

  void add(ggml::Tensor& node) {
    if (touching_.empty() || touching_.back() != &node) touching_.push_back(&node);
  }

  void prepare() {
    lock_ = std::unique_lock(buffer_.mutex);
    const detail::ThreadsForCall threads(buffer_.team.size());
    try {
      if (CellCache* cache = buffer_.cache()) follow(*cache);
    } catch (const Unservable& refusal) {
      own_nodes_.clear();
      idle_nodes_.clear();
      buffer_.leave(refusal.what());
    }
  }

  /// For a whole graph that writes a batch.
  bool settle() {
    const std::lock_guard lock(buffer_.mutex);
    const detail::ThreadsForCall threads(buffer_.team.size());
    try {
      CellCache* cache = buffer_.cache();
      // The second look shows that the layers which have not attended never will.
      for (int look = 0; cache != nullptr && cache->pages() == nullptr; ++look) {
        const std::vector<LayerNode> nodes = nodes_of(*cache);
        if (look == 2 || !is_batch(nodes)) return false;
        buffer_.batches.describe(host_, *cache, nodes, piece_);
      }
    } catch (const Unservable& refusal) {
      buffer_.leave(refusal.what());
    }
    return true;
  }

  void finish() {
    CellCache* cache = buffer_.cache_if_started();
    if (cache == nullptr || cache->pages() == nullptr) return;
    const detail::ThreadsForCall threads(buffer_.team.size());
    if (shift_) shift_->commit(*cache);
    cache->pages()->end_piece();
    buffer_.announce();
  }

 private:
  /// ggml computes a layer that has no pages as it always does.
  [[nodiscard]] std::vector<LayerNode> nodes_of(const CellCache& cache) const {
    std::vector<LayerNode> nodes = layer_nodes(host_, buffer_, touching_, piece_);
    drop_other_layers(cache, nodes);
    return nodes;
  }

  void drop_other_layers(const CellCache& cache, std::vector<LayerNode>& nodes) const {
    std::erase_if(nodes, [&](const LayerNode& node) {
      return cache.pages() != nullptr ? !cache.serves(node.layer)
                                      : !buffer_.batches.refusal_of(node.layer).empty();
    });
  }

  void follow(CellCache& cache) {
    std::vector<LayerNode> nodes = nodes_of(cache);
    const auto is_product = [&](const LayerNode& node) {
      return node.node->op == host_.ops.mul_mat;
    };
    if (!is_batch(nodes) && std::none_of(nodes.begin(), nodes.end(), is_product))
      return follow_shift(cache, nodes);
    if (cache.pages() == nullptr) {
      buffer_.batches.describe(host_, cache, nodes, piece_);
      drop_other_layers(cache, nodes);
    }
    buffer_.batches.start_piece();
    for (const LayerNode& node : nodes) {
      if (node.kind == LayerNode::kOther) throw refusal_of(host_, node);
      if (node.kind == LayerNode::kWrite) {
        follow_write(cache, node);
      } else if (cache.pages() != nullptr) {
        follow_attention(cache, node);
      }
    }
  }

  void follow_shift(CellCache& cache, std::span<const LayerNode> nodes) {
    if (nodes.empty()) return;
    std::vector<ggml::Tensor*> touching;
    for (const LayerNode& node : nodes) touching.push_back(node.node);
    if (cache.pages() != nullptr) shift_ = ShiftNodes::prepare(host_, cache, touching, piece_);
    if (!shift_) return cache.expose();
    for (ggml::Tensor* node : shift_->nodes()) idle_nodes_.emplace_back(host_, *node);
  }

  void follow_write(CellCache& cache, const LayerNode& node) {
    WriteNode write(host_, *node.node, wanted_);
    buffer_.batches.write(cache, write);
    if (cache.pages() == nullptr) return;
    stand_in(*node.node, [&cache, write = std::move(write)](int) { write.stage(cache); });
  }

  void follow_attention(CellCache& cache, const LayerNode& node) {
    const AttentionNode attention = node.attention(host_, wanted_);
    const MaskId mask = buffer_.batches.attend(host_, cache, attention, piece_);
    if (!node.unfused) {
      auto* out = static_cast<float*>(node.node->data);
      return stand_in(*node.node, [&cache, attention, mask, out](int threads) {
        attention.attend(cache, mask, threads, out);
      });
    }
    // The queries are gone by the last node, whose own memory is not free before. So the result
    // waits where the logits would, if they stay there and have the room.
    const ggml::Tensor& logits = *node.node;
    const bool fits = logits.data == node.unfused->soft_max->data &&
                      std::cmp_greater_equal(host_.nelements(&logits), attention.result_size());
    float* waiting = fits ? static_cast<float*>(logits.data) : room_for(attention.result_size());
    stand_in(*node.node, [&cache, attention, mask, waiting](int threads) {
      attention.attend(cache, mask, threads, waiting);
    });
    for (ggml::Tensor* other : node.unfused->between) idle_nodes_.emplace_back(host_, *other);
    stand_in(*node.unfused->result, [attention, waiting, result = node.unfused->result](int) {
      attention.copy_by_head(waiting, *result);
    });
  }

  /// The layers take turns in it.
  float* room_for(std::size_t floats) {
    if (rooms_.empty() || rooms_.back().size() < floats) rooms_.emplace_back(floats);
    return rooms_.back().data();
  }

  void stand_in(ggml::Tensor& node, OwnNode::Work work) {
    own_nodes_.emplace_back(host_, node, buffer_.team, failure_, std::move(work));
  }

  const ggml::Host& host_;
  CacheBuffer& buffer_;
  std::span<ggml::Tensor* const> piece_;
  Wanted wanted_;
  std::exception_ptr& failure_;
  std::unique_lock<std::mutex> lock_;
  std::vector<ggml::Tensor*> touching_;
  std::optional<ShiftNodes> shift_;
  std::vector<std::vector<float>> rooms_;
  std::deque<OwnNode> own_nodes_;
  std::deque<Substitution> idle_nodes_;
};

/// By cache, so that they are always locked in the same order.
std::map<CacheBuffer*, CacheUse> uses_in(const ggml::Host& host,
                                         std::span<ggml::Tensor* const> piece, Wanted wanted,
                                         std::exception_ptr& failure) {
  std::map<CacheBuffer*, CacheUse> uses;
  for (ggml::Tensor* node : piece) {
    if (!host.computes(*node)) continue;
    for_each_member(*node, [&](const CacheBuffer::Member& member) {
      uses.try_emplace(member.owner, host, *member.owner, piece, wanted, failure)
          .first->second.add(*node);
    });
  }
  return uses;
}

/// Unless the piece succeeds, tells its caches that it did not. It allocates nothing.
struct FailureNotice {
  ~FailureNotice() {
    for (const ggml::Tensor* node : piece) {
      if (succeeded) return;
      if (!host.computes(*node)) continue;
      for_each_member(*node,
                      [&](const CacheBuffer::Member& member) { tell(*member.owner, *node); });
    }
  }

  void tell(CacheBuffer& buffer, const ggml::Tensor& node) const {
    const std::lock_guard lock(buffer.mutex);
    CellCache* cache = buffer.cache_if_started();
    if (cache == nullptr) return;
    buffer.batches.fail(*cache);
    if (node.op == host.ops.set_rows || member_of(&node) == nullptr) return;
    // llama.cpp decodes even if a shift has failed, and tries it again before each later batch.
    std::span<const std::int32_t> by_cell;
    for (auto other = piece.begin(); other != piece.end() && by_cell.empty(); ++other)
      by_cell = distances_of(host, **other, cache->cells().size());
    cache->note_failed_shift(computed ? std::span<const std::int32_t>() : by_cell);
  }

  const ggml::Host& host;
  std::span<ggml::Tensor* const> piece;
  bool computed = false;  // If only in part, which may have overwritten the inputs.
  bool succeeded = false;
};

template <class Step>
ggml::Status status_of(const Step& step) try {
  step();
  return ggml::kSuccess;
} catch (const std::exception& failure) {
  report({"this decode fails: ", explain(failure)});
  return dynamic_cast<const std::bad_alloc*>(&failure) != nullptr ? ggml::kAllocFailed
                                                                  : ggml::kFailed;
}

}  // namespace

ggml::Status compute_graph(const ggml::Host& host, Compute stock, ggml::Backend* backend,
                           ggml::Graph* graph, Wanted wanted) {
  const std::span<ggml::Tensor* const> piece = host.nodes_of(graph);
  FailureNotice notice{host, piece};
  std::exception_ptr failure;
  std::map<CacheBuffer*, CacheUse> uses;
  ggml::Status status = status_of([&] {
    if (wanted.empty()) note_inputs(host, piece);
    uses = uses_in(host, piece, wanted, failure);
    for (auto& [buffer, use] : uses) use.prepare();
  });
  if (status != ggml::kSuccess) return status;
  // What ggml itself throws is for its caller to catch.
  notice.computed = true;
  status = stock(backend, graph);
  if (status != ggml::kSuccess) return status;
  status = status_of([&] {
    if (failure) std::rethrow_exception(failure);
    for (auto& [buffer, use] : uses) use.finish();
  });
  notice.succeeded = status == ggml::kSuccess;
  return status;
}

bool settle_caches(const ggml::Host& host, std::span<ggml::Tensor* const> nodes) {
  std::exception_ptr unused;
  bool settled = true;
  for (auto& [buffer, use] : uses_in(host, nodes, {}, unused)) settled = use.settle() && settled;
  return settled;
}

}  // namespace tightkv::llama
