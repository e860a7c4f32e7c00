#include "host/host.h"

#include <algorithm>
#include <cstring>
#include <new>
#include <string_view>
#include <vector>

#include "common/errors.h"

namespace tightkv::llama::ggml {
namespace {

using detail::message;

void expect(bool holds, std::string_view what) {
  if (!holds) throw UnknownHost(message("its ", what, " is laid out in an unknown way"));
}

/// Whether the CPU back end, whose functions are known, has them where the layout says.
bool has_known_functions(const Layout& layout, Backend* backend, Buffer* buffer, BufferType* type) {
  for (int word = kFirstAsyncWord; word < layout.graph_compute.word - kWordsAfterAsync; ++word) {
    if (Slot<Backend, void*>{word}(backend) != nullptr) return false;
  }
  const Slot<Backend, void*> event_record{layout.graph_compute.word + 1};
  const Slot<BufferType, Device*> device_of_type{layout.is_host.word + 1};
  return layout.graph_compute(backend) != nullptr && event_record(backend) == nullptr &&
         kFreeBuffer(buffer) != nullptr && kGetBase(buffer) != nullptr &&
         kInitTensor(buffer) == nullptr && kMemsetTensor(buffer) != nullptr &&
         kSetTensor(buffer) != nullptr && kGetTensor(buffer) != nullptr &&
         layout.copy_tensor(buffer) != nullptr && layout.clear(buffer) != nullptr &&
         layout.is_host(type) != nullptr && device_of_type(type) == nullptr;
}

/// A table of functions is followed by members whose values are known, which shows where it ends.
Layout find_layout(const Functions& ggml, Device* cpu) {
  const int version = api_version_of(ggml, cpu);
  const auto of_version = [&](const Layout& layout) { return layout.api_version == version; };
  if (std::none_of(kLayouts.begin(), kLayouts.end(), of_version)) {
    throw UnknownHost(message("its back ends have API version ", version, ", not ",
                              kLayouts.front().api_version, " to ", kLayouts.back().api_version));
  }
  expect(kRegistryOfDevice(cpu) == ggml.backend_dev_backend_reg(cpu), "ggml_backend_device");
  BufferType* type = ggml.backend_cpu_buffer_type();
  const std::shared_ptr<Backend> backend(ggml.backend_dev_init(cpu, nullptr), ggml.backend_free);
  const std::shared_ptr<Buffer> buffer(ggml.backend_buft_alloc_buffer(type, 64),
                                       ggml.backend_buffer_free);
  if (!backend || !buffer) throw std::bad_alloc();
  const auto* found = std::find_if(kLayouts.begin(), kLayouts.end(), [&](const Layout& layout) {
    return of_version(layout) && layout.buffer_type(buffer.get()) == type &&
           layout.device(backend.get()) == cpu;
  });
  expect(found != kLayouts.end() && has_known_functions(*found, backend.get(), buffer.get(), type),
         "ggml_backend or ggml_backend_buffer");
  return *found;
}

/// Has ggml make a node of each kind, and checks what the plugin will read from such nodes.
class SampleNodes {
 public:
  explicit SampleNodes(const Host& host) : ggml_(host), context_(host.context(1 << 16)) {}

  [[nodiscard]] Ops ops() const {
    Context* context = context_.get();
    Tensor* table = tensor(kFloat32, 8, 2, 1);
    Tensor* view = ggml_.view_1d(context, table, 4, 16);
    expect(table->ne == decltype(table->ne){8, 2, 1, 1} &&
               table->nb == decltype(table->nb){4, 32, 64, 64} && view->view_src == table &&
               view->view_offs == 16 && view->data == ggml_.get_data(view) &&
               view->name.data() == ggml_.get_name(view),
           "ggml_tensor");
    return {.none = op_of(table, "NONE"),
            .views = {op_of(view, "VIEW"), op_of(ggml_.reshape_1d(context, table, 16), "RESHAPE"),
                      op_of(ggml_.permute(context, table, 1, 0, 2, 3), "PERMUTE"),
                      op_of(ggml_.transpose(context, table), "TRANSPOSE")},
            .permute = op_of(ggml_.permute(context, table, 1, 0, 2, 3), "PERMUTE"),
            .copy = op_of(ggml_.cast(context, table, kFloat16), "CPY"),
            .get_rows = op_of(ggml_.get_rows(context, table, tensor(kInt32, 1, 1, 1)), "GET_ROWS"),
            .soft_max = soft_max(table),
            .mul_mat = op_of(ggml_.mul_mat(context, table, table), "MUL_MAT"),
            .rope = rope(table),
            .set_rows = set_rows(table),
            .attention = attention(),
            .custom = custom()};
  }

 private:
  [[nodiscard]] Tensor* tensor(int type, int ne0, int ne1, int ne2) const {
    return ggml_.new_tensor_3d(context_.get(), type, ne0, ne1, ne2);
  }

  int op_of(const Tensor* node, std::string_view name) const {
    expect(name == ggml_.op_name(node->op), name);
    return node->op;
  }

  int soft_max(Tensor* table) const {
    Tensor* mask = tensor(kFloat32, 8, 2, 1);
    const Tensor* node = ggml_.soft_max_ext(context_.get(), table, mask, 0.5F, 2);
    expect(node->src[1] == mask && params_of<SoftMaxParams>(*node).max_bias == 2, "SOFT_MAX");
    return op_of(node, "SOFT_MAX");
  }

  int rope(Tensor* table) const {
    Tensor* positions = tensor(kInt32, 1, 1, 1);
    const Tensor* node = ggml_.rope(context_.get(), table, positions, 8, 0);
    expect(node->src[kUnturned] == table && node->src[kPositions] == positions, "ROPE");
    return op_of(node, "ROPE");
  }

  int set_rows(Tensor* table) const {
    Tensor* indices = tensor(kInt64, 1, 1, 1);
    const Tensor* node = ggml_.set_rows(context_.get(), table, tensor(kFloat32, 8, 1, 1), indices);
    expect(node->view_src == table && node->src[kRowIndices] == indices, "SET_ROWS");
    return op_of(node, "SET_ROWS");
  }

  [[nodiscard]] int attention() const {
    // Older releases want a mask of at least 64 rows.
    const std::array sources{tensor(kFloat32, 8, 3, 2), tensor(kFloat16, 8, 4, 1),
                             tensor(kFloat16, 8, 4, 1), tensor(kFloat16, 4, 64, 1),
                             tensor(kFloat32, 2, 1, 1)};
    Tensor* node = ggml_.flash_attn_ext(context_.get(), sources[kQ], sources[kK], sources[kV],
                                        sources[kMask], 0.5F, 2, 3);
    ggml_.flash_attn_ext_add_sinks(node, sources[kSinks]);
    const auto params = params_of<AttentionParams>(*node);
    expect(std::equal(sources.begin(), sources.end(), node->src.begin()) && params.scale == 0.5F &&
               params.max_bias == 2 && params.softcap == 3 &&
               node->ne == decltype(node->ne){8, 2, 3, 1},
           "FLASH_ATTN_EXT");
    return op_of(node, "FLASH_ATTN_EXT");
  }

  [[nodiscard]] int custom() const {
    const CustomParams given{[](Tensor*, int, int, void*) {}, 7, context_.get()};
    const Tensor* node = ggml_.custom_4d(context_.get(), kFloat32, 1, 1, 1, 1, nullptr, 0,
                                         given.run, given.tasks, given.argument);
    const auto params = params_of<CustomParams>(*node);
    expect(params.run == given.run && params.tasks == 7 && params.argument == given.argument,
           "CUSTOM");
    return op_of(node, "CUSTOM");
  }

  const Host& ggml_;
  std::shared_ptr<Context> context_;
};

}  // namespace

int api_version_of(const Functions& functions, Device* device) {
  return reinterpret_cast<RegistryOfNothing*>(functions.backend_dev_backend_reg(device))
      ->api_version;
}

Host::Host(const Functions& functions, Device* cpu_device)
    : Functions(functions), cpu(cpu_device), layout(find_layout(functions, cpu)) {
  constexpr std::size_t kObjectHeader = 32;
  expect(tensor_overhead() == kObjectHeader + sizeof(Tensor), "ggml_tensor");
  ops = SampleNodes(*this).ops();
  const std::shared_ptr<Context> room = context(1 << 12);
  Graph* graph = new_graph_custom(room.get(), 1, false);
  graph_header_bytes =
      reinterpret_cast<std::byte*>(graph_nodes(graph)) - reinterpret_cast<std::byte*>(graph);
}

bool Host::is_view(const Tensor& tensor) const {
  return std::find(ops.views.begin(), ops.views.end(), tensor.op) != ops.views.end();
}

std::span<Tensor* const> Host::nodes_of(Graph* graph) const {
  return {graph_nodes(graph), static_cast<std::size_t>(graph_n_nodes(graph))};
}

Graph* Host::graph_starting_with(std::span<Tensor* const> piece) const {
  auto* list = reinterpret_cast<std::byte*>(const_cast<Tensor**>(piece.data()));
  auto* whole = reinterpret_cast<Graph*>(list - graph_header_bytes);
  return graph_nodes(whole) == piece.data() ? whole : nullptr;
}

void Host::compute_alone(Context* context, Tensor* node) const {
  Graph* graph = new_graph_custom(context, 1, false);
  graph_add_node(graph, node);
  const std::shared_ptr<Backend> backend(backend_dev_init(cpu, nullptr), backend_free);
  if (!backend) throw std::bad_alloc();
  if (void* set = backend_reg_get_proc_address(backend_dev_backend_reg(cpu),
                                               "ggml_backend_set_n_threads")) {
    reinterpret_cast<void (*)(Backend*, int)>(set)(backend.get(), 1);
  }
  if (backend_graph_compute(backend.get(), graph) != kSuccess) throw std::bad_alloc();
}

std::shared_ptr<Context> Host::context(std::size_t bytes) const {
  // ggml aborts if it cannot allocate the memory itself.
  auto memory = std::make_shared<std::vector<std::max_align_t>>(bytes / sizeof(std::max_align_t));
  return {init({memory->size() * sizeof(std::max_align_t), memory->data(), false}),
          [memory, release = free](Context* made) { release(made); }};
}

}  // namespace tightkv::llama::ggml
