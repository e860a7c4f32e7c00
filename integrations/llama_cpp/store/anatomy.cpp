#include "store/anatomy.h"

#include <algorithm>
#include <cstring>
#include <map>
#include <string_view>

#include "common/errors.h"
#include "store/devices.h"

namespace tightkv::llama {
namespace {

template <class T>
void add_once(std::vector<T>& list, const T& value) {
  if (std::find(list.begin(), list.end(), value) == list.end()) list.push_back(value);
}

bool by_name(const ggml::Tensor* a, const ggml::Tensor* b) {
  return std::strcmp(a->name.data(), b->name.data()) < 0;
}

class Dissection {
  using Tensor = ggml::Tensor;

 public:
  Dissection(const ggml::Host& host, Anatomy& anatomy) : host_(host), graph_(anatomy) {
    // A graph may have branches for tokens and for embeddings, and compute only one.
    const auto is_marked = [](const Tensor* node) {
      return (node->flags & ggml::kMustBeComputed) != 0;
    };
    const bool skips = std::any_of(graph_.nodes.begin(), graph_.nodes.end(), is_marked);
    for (Tensor* node : graph_.nodes) {
      if (host.computes(*node) && (!skips || is_marked(node))) computed_.push_back(node);
    }
  }

  void find_changes() {
    for (const Tensor* node : computed_) {
      const Tensor& root = ggml::root_of(*node);
      if (what_is_in(root) == Holds::kNothing || host_.nelements(node) == 0) continue;
      BufferWatch& watch = watch_of(root.buffer);
      add_once(graph_.changed, &watch);
      graph_.changes.push_back(node);
      if (watch.cache.store != nullptr) graph_.store = watch.cache.store;
    }
  }

  /// Throws Unservable.
  void find_the_rest() {
    const auto is_in_place_shift = [&](const Tensor* node) {
      return node->op != host_.ops.set_rows && what_is_in(ggml::root_of(*node)) != Holds::kState;
    };
    if (std::all_of(graph_.changes.begin(), graph_.changes.end(), is_in_place_shift)) return;
    for (Tensor* node : computed_) {
      const Holds holds = what_is_in(ggml::root_of(*node));
      if (holds == Holds::kState) add_state_change(*node);
      if (holds == Holds::kKeys || holds == Holds::kValues) add_write(*node, holds);
      add_reading(*node);
      note_memory(*node);
    }
    count_tokens();
    check_caches();
    find_token_inputs();
    follow_tokens();
    find_outputs();
  }

 private:
  template <class... Parts>
  [[noreturn]] static void give_up(const Parts&... parts) {
    throw Unservable(detail::message(parts...));
  }

  [[nodiscard]] Tensor* source(const Tensor& node, std::size_t index) const {
    return viewed(host_, original_source(node, index));
  }

  /// The input that a source is, perhaps after a cast. Null if it is none.
  [[nodiscard]] const Tensor* input(const Tensor& node, std::size_t index) const {
    const Tensor* found = source(node, index);
    if (found != nullptr && found->op == host_.ops.copy) found = source(*found, 0);
    return found != nullptr && is_input(host_, *found) ? found : nullptr;
  }

  CellGroup& group_of(const Tensor& root) {
    BufferWatch* watch = &watch_of(root.buffer);
    const auto found = std::find_if(graph_.groups.begin(), graph_.groups.end(),
                                    [&](const CellGroup& group) { return group.watch == watch; });
    return found != graph_.groups.end() ? *found : graph_.groups.emplace_back(CellGroup{watch});
  }

  void add_write(Tensor& node, Holds holds) {
    Tensor& root = ggml::root_of(node);
    const Tensor* cells = node.op == host_.ops.set_rows ? input(node, ggml::kRowIndices) : nullptr;
    const bool by_channel = node.ne[0] != root.ne[0];
    if (cells == nullptr || cells->type != ggml::kInt64 || node.view_offs != 0 ||
        (by_channel && (node.ne[0] != 1 || holds != Holds::kValues)))
      give_up("the model applies ", host_.op_name(node.op), " to ", root.name.data());
    CellGroup& group = group_of(root);
    if (holds == Holds::kKeys && std::exchange(group.cells, cells) != cells &&
        keyed_[group.watch] != 0)
      give_up("its layers are not all written alike");
    if (holds == Holds::kKeys) ++keyed_[group.watch];
    understood_.insert(cells);
    graph_.writes.push_back(
        {&node, &root, static_cast<std::size_t>(&group - graph_.groups.data()), by_channel});
  }

  void add_state_change(const Tensor& node) {
    Tensor& root = *node.view_src;
    Recurrence& recurrence = graph_.recurrence;
    const std::string_view op = host_.op_name(node.op);
    const auto row = static_cast<Cell>(node.view_offs / root.nb[1]);
    if (host_.nelements(&node) == 0) return;
    if (op == "FILL" || op == "SCALE") return void(recurrence.zeroed = row);
    if (node.op != host_.ops.copy)
      give_up("the model keeps earlier recurrent states, as for drafts");
    const Tensor* from = source(node, 0);
    if (from->op == host_.ops.get_rows && source(*from, 0) == &root)
      return;  // It only moves states.
    if (!recurrence.tensors.empty() && row != recurrence.first)
      give_up("the model keeps earlier recurrent states, as for drafts");
    recurrence.first = row;
    numbers_of_states_[&root] += host_.nelements(&node);
    add_once(recurrence.tensors, &root);
    add_once(recurrence.watches, &watch_of(root.buffer));
  }

  void add_reading(const Tensor& node) {
    if (node.op == host_.ops.attention) {
      add_attention(*original_source(node, ggml::kK), input(node, ggml::kMask),
                    input(node, ggml::kCellLists),
                    ggml::params_of<ggml::AttentionParams>(node).max_bias);
    } else if (node.op == host_.ops.soft_max && node.src[1] != nullptr) {
      const Tensor* logits = &node;
      while (logits->op != host_.ops.mul_mat && logits->src[0] != nullptr)
        logits = original_source(*logits, 0);
      if (logits->op == host_.ops.mul_mat)
        add_attention(*original_source(*logits, 0), input(node, 1), nullptr,
                      ggml::params_of<ggml::SoftMaxParams>(node).max_bias);
    } else if (node.op == host_.ops.get_rows && what_is_in(*source(node, 0)) == Holds::kState) {
      graph_.recurrence.sources = input(node, 1);
      understood_.insert(graph_.recurrence.sources);
    }
  }

  /// The mask of any later layer must be the first's, unless nothing that it yields is cached.
  void add_attention(const Tensor& view, const Tensor* mask, const Tensor* lists, float bias) {
    const Tensor* keys = &view;
    if (keys->op == host_.ops.copy) keys = original_source(*keys, 0);  // A cache in float32.
    if (what_is_in(ggml::root_of(*keys)) != Holds::kKeys) return;
    CellGroup& group = group_of(ggml::root_of(*keys));
    if (group.keys != nullptr) return;
    if (mask == nullptr || mask->ne[2] != 1) give_up("the model computes its attention mask");
    group = {group.watch, group.cells, keys, mask, lists, bias != 0};
    understood_.insert({mask, lists});
  }

  void note_memory(const Tensor& node) {
    const Tensor& root = ggml::root_of(node);
    if (what_is_in(root) == Holds::kNothing && host_.nelements(&node) != 0) {
      if (host_.backend_buffer_get_usage(root.buffer) != ggml::kHoldsResults)
        give_up("the graph writes to ", root.name.data(), ", which another model may read");
      graph_.in_host_memory = graph_.in_host_memory && host_.backend_buffer_is_host(root.buffer);
    }
    for (std::size_t i = 0; i < node.src.size(); ++i) {
      if (original_source(node, i) != node.src[i]) graph_.in_host_memory = false;
      Tensor* leaf = source(node, i);
      if (leaf == nullptr || !is_input(host_, *leaf) || host_.nelements(leaf) == 0 ||
          (node.op == host_.ops.copy && i == 1))
        continue;
      if (!host_.backend_buffer_is_host(leaf->buffer))
        give_up("its input ", leaf->name.data(), " is not in the CPU's memory");
      add_once(graph_.inputs, leaf);
    }
  }

  void count_tokens() {
    if (!graph_.groups.empty() && graph_.groups.front().cells != nullptr) {
      tokens_ = graph_.groups.front().cells->ne[0];
      return;
    }
    for (const Tensor* leaf : graph_.inputs) {
      if (std::string_view(leaf->name.data()) == "inp_tokens") tokens_ = leaf->ne[0];
    }
    if (tokens_ == 0) give_up("its batch has no tokens");
  }

  void check_caches() {
    for (CellGroup& group : graph_.groups) {
      if (group.cells == nullptr) give_up("the model reads a cache that it does not write");
      if (group.mask == nullptr) give_up("the model writes a cache that it does not attend to");
      const std::int64_t slices = group.mask->ne[3];
      if (group.cells->ne[0] != tokens_ || tokens_ % slices != 0 ||
          group.mask->ne[1] < tokens_ / slices)
        give_up("its layers are not all written alike");
      const CellGroup* first =
          &*std::find_if(graph_.groups.begin(), graph_.groups.end(), [&](const CellGroup& other) {
            return other.cells == group.cells && other.mask == group.mask;
          });
      group.cache = first == &group ? graph_.caches++ : first->cache;
      group.watch->cache.saved.expect_tensors(keyed_[group.watch]);
    }
    std::sort(graph_.writes.begin(), graph_.writes.end(),
              [](const RowWrite& a, const RowWrite& b) { return by_name(a.tensor, b.tensor); });
    for (std::size_t i = 0; i < graph_.writes.size(); ++i) {
      if (i != 0 && graph_.writes[i].tensor == graph_.writes[i - 1].tensor)
        give_up("one graph goes through its layers twice");
      close_other_ways(graph_.writes[i].tensor->buffer);
    }
    check_states();
  }

  void check_states() {
    Recurrence& recurrence = graph_.recurrence;
    if (recurrence.tensors.empty()) return;
    std::sort(recurrence.tensors.begin(), recurrence.tensors.end(), by_name);
    const Tensor* first = recurrence.tensors.front();
    recurrence.sequences = static_cast<int>(numbers_of_states_[first] / first->ne[0]);
    std::map<BufferWatch*, std::size_t> counts;
    for (const Tensor* tensor : recurrence.tensors) {
      if (recurrence.sources == nullptr ||
          numbers_of_states_[tensor] != recurrence.sequences * tensor->ne[0] ||
          recurrence.sequences > recurrence.sources->ne[0] || tokens_ % recurrence.sequences != 0)
        give_up("the model keeps earlier recurrent states, as for drafts");
      close_other_ways(tensor->buffer);
      ++counts[&watch_of(tensor->buffer)];
    }
    for (const auto& [watch, count] : counts) watch->cache.saved.expect_tensors(count);
  }

  void find_token_inputs() {
    std::unordered_set<const Tensor*> cached(graph_.changes.begin(), graph_.changes.end());
    for (std::size_t left = computed_.size(); left-- > 0;) {
      const Tensor& node = *computed_[left];
      for (std::size_t i = 0; i < (node.op == host_.ops.copy ? 1 : node.src.size()); ++i) {
        const Tensor* from = source(node, i);
        if (from == nullptr || !cached.contains(&node)) continue;
        cached.insert(from);
        if (is_input(host_, *from) && !understood_.contains(from)) add_token_input(node, i, *from);
      }
    }
  }

  void add_token_input(const Tensor& node, std::size_t index, const Tensor& leaf) {
    understood_.insert(&leaf);
    const std::int64_t count = host_.nelements(&leaf);
    const std::string_view name = leaf.name.data();
    if (name.ends_with("_rot")) return;  // A Hadamard matrix, for a quantized cache.
    const auto outermost = std::find_if(leaf.ne.rbegin(), leaf.ne.rend() - 1,
                                        [](std::int64_t size) { return size != 1; });
    const bool has_ids = node.op == host_.ops.get_rows && source(node, 0)->op == host_.ops.none &&
                         (count == tokens_ || count == 1);
    const bool has_positions =
        (node.op == host_.ops.rope || name == "inp_pos") && count % tokens_ == 0;
    if (leaf.type == ggml::kInt32 && count == leaf.ne[0] && (index == 1 || name == "inp_pos") &&
        (has_ids || has_positions)) {
      graph_.token_inputs.push_back(
          {&leaf, has_positions ? TokenInput::kPositions : TokenInput::kIds});
    } else if (leaf.type == ggml::kFloat32 &&
               (tokens_ == 1 ? count == leaf.ne[0] : *outermost == tokens_)) {
      graph_.token_inputs.push_back({&leaf, TokenInput::kNumbers});
    } else {
      give_up("the model has the input ", name, ", which tightkv does not know");
    }
  }

  void follow_tokens() {
    std::stable_sort(graph_.token_inputs.begin(), graph_.token_inputs.end(),
                     [](const TokenInput& a, const TokenInput& b) { return a.role < b.role; });
    std::unordered_set<const Tensor*> seeds;
    for (const TokenInput& each : graph_.token_inputs) {
      if (host_.nelements(each.tensor) >= tokens_) seeds.insert(each.tensor);
    }
    const auto carries = [&](const Tensor* tensor) {
      return seeds.contains(tensor) || graph_.carries_tokens(tensor);
    };
    for (const Tensor* node : computed_) {
      if (node->op == host_.ops.get_rows && carries(source(*node, 0)) &&
          input(*node, 1) != nullptr) {
        add_once(graph_.picks, input(*node, 1));
        continue;
      }
      // A view of a cache stands for the whole, whichever node wrote it last.
      for (std::size_t i = 0;
           i < node->src.size() && what_is_in(ggml::root_of(*node)) == Holds::kNothing; ++i) {
        if (carries(source(*node, i))) graph_.with_tokens.insert(node);
      }
    }
  }

  void find_outputs() {
    const auto is_flagged = [](const Tensor* node) { return (node->flags & ggml::kIsOutput) != 0; };
    std::unordered_set<const Tensor*> used;
    for (const Tensor* node : computed_) {
      for (std::size_t i = 0; i < node->src.size(); ++i) used.insert(source(*node, i));
    }
    for (Tensor* node : graph_.nodes) {
      // Older releases flag none. A node that works in place may act on another's result.
      const bool in_place =
          host_.computes(*node) && node->view_src != nullptr && !used.contains(node);
      if (!is_flagged(node) && node != graph_.nodes.back() && !in_place) continue;
      Tensor* output = viewed(host_, node);
      if (host_.nelements(node) == 0 || what_is_in(ggml::root_of(*node)) != Holds::kNothing ||
          !host_.computes(*output) ||
          std::find(computed_.begin(), computed_.end(), output) == computed_.end())
        continue;
      if (graph_.carries_tokens(output))
        throw Unservable(detail::message("the host may read ", node->name.data(),
                                         " of every token, as it does for some drafts"),
                         "use no such draft, and a recent llama.cpp");
      add_once(graph_.outputs, output);
    }
    graph_.tokens = static_cast<int>(tokens_);
  }

  const ggml::Host& host_;
  Anatomy& graph_;
  std::vector<Tensor*> computed_;
  std::int64_t tokens_ = 0;
  std::unordered_set<const Tensor*> understood_;  // Inputs.
  std::map<BufferWatch*, std::size_t> keyed_;     // How many layers' keys each has.
  std::map<const Tensor*, std::int64_t> numbers_of_states_;
};

}  // namespace

Anatomy::Anatomy(const ggml::Host& host, std::span<ggml::Tensor* const> whole) : nodes(whole) {
  Dissection dissection(host, *this);
  dissection.find_changes();
  try {
    if (store != nullptr) dissection.find_the_rest();
  } catch (const Unservable& cause) {
    unknown = cause.what();
  }
}

ggml::Tensor* viewed(const ggml::Host& host, const ggml::Tensor* tensor) {
  while (tensor != nullptr && host.is_view(*tensor)) tensor = original_source(*tensor, 0);
  return const_cast<ggml::Tensor*>(tensor);
}

bool is_input(const ggml::Host& host, const ggml::Tensor& tensor) {
  return tensor.op == host.ops.none &&
         (tensor.buffer == nullptr ||
          host.backend_buffer_get_usage(tensor.buffer) == ggml::kHoldsResults);
}

}  // namespace tightkv::llama
