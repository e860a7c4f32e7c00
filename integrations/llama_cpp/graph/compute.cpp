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
#include "common/errors.h"
#include "common/executor.h"
#include "graph/inputs.h"
#include "graph/shift_nodes.h"
#include "plugin/messages.h"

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
    if (nodes_.empty() || nodes_.back() != &node) nodes_.push_back(&node);
  }

  void prepare() {
    lock_ = std::unique_lock(buffer_.mutex);
    const detail::ThreadsForCall threads(buffer_.team.size());
    try {
      if (CellCache* cache = buffer_.cache()) follow(*cache);
    } catch (const Unservable& refusal) {
      own_nodes_.clear();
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
        if (look == 2 || !is_batch()) return false;
        describe(*cache);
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
  [[nodiscard]] bool is_write(const ggml::Tensor& node) const {
    return node.op == host_.ops.set_rows && member_of(node.src[ggml::kNewRows]) == nullptr;
  }

  /// ggml computes a layer that has no pages as it always does.
  void drop_nodes_of_other_layers(const CellCache& cache) {
    if (cache.pages() == nullptr) return;
    std::erase_if(nodes_, [&](const ggml::Tensor* node) {
      bool served = false;
      for_each_member(*node, [&](const CacheBuffer::Member& member) {
        served = served || (member.owner == &buffer_ && cache.serves(member.part.layer));
      });
      return !served;
    });
  }

  /// Whether the nodes only write and attend. Otherwise none does.
  [[nodiscard]] bool is_batch() const {
    const ggml::Tensor* other = nullptr;
    bool of_a_batch = false;
    for (const ggml::Tensor* node : nodes_) {
      if (node->op == host_.ops.mul_mat) throw flash_attention_is_off();
      const bool known = node->op == host_.ops.attention || is_write(*node);
      of_a_batch = of_a_batch || known;
      if (!known) other = node;
    }
    if (other != nullptr && of_a_batch)
      throw Unservable(detail::message("the model applies ", host_.op_name(other->op), " to them"));
    return other == nullptr;
  }

  void follow(CellCache& cache) {
    drop_nodes_of_other_layers(cache);
    if (is_batch()) return follow_batch(cache);
    if (cache.pages() != nullptr) shift_ = ShiftNodes::prepare(host_, cache, nodes_);
    if (!shift_) return cache.expose();
    for (ggml::Tensor* node : nodes_) stand_in(*node, [](int) {});
  }

  void follow_batch(CellCache& cache) {
    BatchFollower& batches = buffer_.batches;
    if (cache.pages() == nullptr) describe(cache);
    batches.start_piece();
    for (ggml::Tensor* node : nodes_) {
      if (is_write(*node)) {
        const WriteNode write(host_, *node, cache.cells().size(), wanted_);
        batches.write(cache, write);
        if (cache.pages() != nullptr) stand_in(*node, [&cache, write](int) { write.stage(cache); });
      } else if (cache.pages() != nullptr) {
        const AttentionNode attention(*node, wanted_);
        const MaskId mask = batches.attend(host_, cache, attention, piece_);
        stand_in(*node, [&cache, attention, mask](int threads) {
          attention.attend(cache, mask, threads);
        });
      }
    }
  }

  void describe(CellCache& cache) {
    std::vector<WriteNode> writes;
    std::vector<AttentionNode> attentions;
    for (const ggml::Tensor* node : nodes_) {
      if (is_write(*node)) {
        writes.emplace_back(host_, *node, cache.cells().size());
      } else {
        attentions.emplace_back(*node).forget_unused_cells(cache);
      }
    }
    buffer_.batches.describe(host_, cache, writes, attentions);
    drop_nodes_of_other_layers(cache);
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
  std::vector<ggml::Tensor*> nodes_;
  std::optional<ShiftNodes> shift_;
  std::deque<OwnNode> own_nodes_;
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
