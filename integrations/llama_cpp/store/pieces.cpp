#include "store/pieces.h"

#include <algorithm>
#include <cstdlib>
#include <memory>
#include <utility>

#include "plugin/messages.h"
#include "plugin/status.h"
#include "store/devices.h"
#include "store/recall.h"
#include "store/record.h"
#include "store/study.h"

namespace tightkv::llama {
namespace {

using Nodes = std::span<ggml::Tensor* const>;

/// ggml keeps its pieces in the heap. It makes them on its stack only for a program's callback,
/// which may look at any node.
bool is_watched_by_program(const ggml::Graph* piece) {
  constexpr std::intptr_t kFrames = 8 << 10;
  return std::abs(reinterpret_cast<std::intptr_t>(piece) -
                  reinterpret_cast<std::intptr_t>(__builtin_frame_address(0))) < kFrames;
}

/// For when even a study has failed. It allocates nothing, unless a cache has no names anyway.
void forget_all_in(Nodes nodes) noexcept {
  for (const ggml::Tensor* node : nodes) try {
      const ggml::Tensor& root = ggml::root_of(*node);
      if (what_is_in(root) == Holds::kNothing) continue;
      BufferWatch::Cache& cache = watch_of(root.buffer).cache;
      cache.saved.abandon();
      cache.names.forget_all();
    } catch (const std::bad_alloc&) {  // NOLINT(bugprone-empty-catch)
    }
}

/// Between its pieces, ggml may read which experts were chosen, and aborts on a stray number.
void skip(const ggml::Host& host, Nodes piece) {
  static constexpr std::array<std::byte, 1 << 12> kZeros{};
  for (ggml::Tensor* node : piece) {
    if (!host.computes(*node) || node->type != ggml::kInt32) continue;
    for (std::size_t offset = 0, size = host.nbytes(node); offset < size; offset += kZeros.size())
      host.backend_tensor_set(node, kZeros.data(), offset, std::min(kZeros.size(), size - offset));
  }
}

/// One graph, from its first piece to its last.
class Pass {
 public:
  Pass(const ggml::Host& host, Nodes nodes) : host_(host), nodes_(nodes), next_(nodes.data()) {}

  [[nodiscard]] bool comes_next(Nodes piece) const { return piece.data() == next_; }
  [[nodiscard]] bool done() const { return next_ == nodes_.data() + nodes_.size(); }

  /// `on_cpu` is empty unless the first piece is the CPU's.
  void begin(bool has_callback, Recall::ComputeSome on_cpu) noexcept try {
    study_ = study_of(host_, nodes_);
    const Anatomy& graph = study_->anatomy;
    if (graph.store == nullptr) return;
    for (BufferWatch* watch : graph.changed)
      watch->cache.saved.settle(watch->cache.names, *graph.store);
    const std::string obstacle = obstacle_to_storing(has_callback);
    if (!obstacle.empty()) report_once("reading prompts without the store, because " + obstacle);
    if (!obstacle.empty() || !study_->identity) return forget_what_changes(host_, graph);

    note_inputs(host_, nodes_);
    if (!settle_caches(host_, nodes_) || !graph.in_host_memory) on_cpu = nullptr;
    sliced_ = on_cpu != nullptr;
    NamedBatch& batch = batch_.emplace(host_, graph, *study_->identity);
    record_ends_of_prompts(batch);
    skips_ = recall_.emplace(batch, std::move(on_cpu)).prepare();
  } catch (const std::exception& failure) {
    give_up(failure);
  }

  /// Whether its pieces are needless. Then only the rest of its batch must be computed, once.
  [[nodiscard]] bool skips() const { return skips_; }
  ggml::Status compute_the_rest() {
    return recall_->compute_the_rest();
  }  // NOLINT(*-optional-access)

  void pass(ggml::Backend* backend, Nodes piece) {
    next_ += piece.size();
    if (skips_ && !sliced_) skip(host_, piece);
    if (batch_ && std::count(backends_.begin(), backends_.end(), backend) == 0)
      *std::find(backends_.begin(), backends_.end() - 1, nullptr) = backend;
  }

  void finish() noexcept try {
    if (!batch_ || !recall_) return;
    bool waited = false;
    const auto wait = [&] {
      if (std::exchange(waited, true)) return;
      for (ggml::Backend* backend : backends_) {
        if (backend != nullptr) host_.backend_synchronize(backend);
      }
    };
    // The next batch may come from the store, and go where this one is still being read.
    if (std::any_of(batch_->texts.begin(), batch_->texts.end(),
                    [](const Text& text) { return !text.all_outputs; }))
      wait();
    tell(recall_->finish());
    batch_->commit();
    record(*batch_, wait, [&] { return !skips_ && !recall_->can_slice(); });
  } catch (const std::exception& failure) {
    give_up(failure);
  }

 private:
  [[nodiscard]] std::string obstacle_to_storing(bool has_callback) const {
    if (!study_->identity) return study_->anatomy.unknown;
    if (has_callback) return "the program watches the graph through a callback";
    if (any_was_overwritten(study_->identity->files))
      return "the model's file has been written to; load it again";
    return "";
  }

  void give_up(const std::exception& failure) noexcept {
    recall_.reset();
    batch_.reset();
    forget_all_in(nodes_);
    std::array<char, 512> line{};
    const std::string_view cause = explain(failure);
    std::snprintf(line.data(), line.size(), "reading a prompt without the store: %.*s",
                  static_cast<int>(cause.size()), cause.data());
    report_once(line.data());
  }

  /// A hit gets one line, when it ends.
  void tell(std::int64_t reused) {
    std::int64_t& untold = batch_->trails.untold;  // NOLINT(*-optional-access)
    untold += reused;
    if (reused != 0) count_reused(reused);
    const auto goes_on = [](const Text& text) {
      return text.trail->checked && text.first_output == text.line.end();
    };
    if (untold != 0 && std::none_of(batch_->texts.begin(), batch_->texts.end(),
                                    goes_on))  // NOLINT(*-optional-access)
      report({"reused ", with_commas(std::exchange(untold, 0)), " tokens from the store"});
  }

  const ggml::Host& host_;
  Nodes nodes_;
  ggml::Tensor* const* next_;
  std::shared_ptr<const Study> study_;
  std::optional<NamedBatch> batch_;
  std::optional<Recall> recall_;
  std::array<ggml::Backend*, 16> backends_{};  // ggml's most.
  bool sliced_ = false;
  bool skips_ = false;
};

thread_local std::optional<Pass> pass_in_hand;

/// The plugin computes small graphs of its own in the midst of a piece.
thread_local bool in_piece = false;

/// Ends the pass, unless it is told that more pieces are to come.
struct PieceInHand {
  PieceInHand() { in_piece = true; }
  ~PieceInHand() {
    if (!goes_on) pass_in_hand.reset();
    in_piece = false;
  }
  PieceInHand(const PieceInHand&) = delete;
  PieceInHand& operator=(const PieceInHand&) = delete;

  bool goes_on = false;
};

}  // namespace

ggml::Status compute_with_store(const ggml::Host& host, Compute stock, ggml::Backend* backend,
                                ggml::Graph* piece) {
  const bool on_cpu = host.layout.device(backend) == host.cpu;
  const auto compute = [&] {
    return on_cpu ? compute_graph(host, stock, backend, piece) : stock(backend, piece);
  };
  const Nodes nodes = host.nodes_of(piece);
  if (!devices_are_hooked() || in_piece || nodes.empty()) return compute();

  PieceInHand in_hand;
  ggml::Status status = ggml::kSuccess;
  if (ggml::Graph* whole = host.graph_starting_with(nodes)) {
    const auto compute_some = [&host, stock, backend](ggml::Graph* sliced, Wanted wanted) {
      return compute_graph(host, stock, backend, sliced, wanted);
    };
    Pass& pass = pass_in_hand.emplace(host, host.nodes_of(whole));
    pass.begin(whole != piece && is_watched_by_program(piece),
               on_cpu ? Recall::ComputeSome(compute_some) : nullptr);
    if (pass.skips()) status = pass.compute_the_rest();
  } else if (!pass_in_hand || !pass_in_hand->comes_next(nodes)) {
    forget_all_in(nodes);  // Some piece has gone to a device that is not hooked.
    return compute();
  }
  Pass& pass = *pass_in_hand;
  if (!pass.skips()) status = compute();
  if (status != ggml::kSuccess) return status;
  pass.pass(backend, nodes);
  if (pass.done()) pass.finish();
  in_hand.goes_on = !pass.done();
  return status;
}

}  // namespace tightkv::llama
