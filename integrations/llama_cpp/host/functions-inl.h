// The name and signature of each function of ggml's that the plugin calls. Whoever includes this
// defines TIGHTKV_GGML.
TIGHTKV_GGML(op_name, const char*(int));
TIGHTKV_GGML(type_name, const char*(int));
TIGHTKV_GGML(op_desc, const char*(const Tensor*));
TIGHTKV_GGML(get_type_traits, const TypeTraits*(int));
TIGHTKV_GGML(nbytes, std::size_t(const Tensor*));
TIGHTKV_GGML(nelements, std::int64_t(const Tensor*));
TIGHTKV_GGML(graph_overhead_custom, std::size_t(std::size_t, bool));
TIGHTKV_GGML(tensor_overhead, std::size_t());
TIGHTKV_GGML(init, Context*(InitParams));
TIGHTKV_GGML(free, void(Context*));
TIGHTKV_GGML(get_name, const char*(const Tensor*));
TIGHTKV_GGML(get_data, void*(const Tensor*));
TIGHTKV_GGML(new_tensor_3d, Tensor*(Context*, int, std::int64_t, std::int64_t, std::int64_t));
TIGHTKV_GGML(view_1d, Tensor*(Context*, Tensor*, std::int64_t, std::size_t));
TIGHTKV_GGML(reshape_1d, Tensor*(Context*, Tensor*, std::int64_t));
TIGHTKV_GGML(permute, Tensor*(Context*, Tensor*, int, int, int, int));
TIGHTKV_GGML(transpose, Tensor*(Context*, Tensor*));
TIGHTKV_GGML(cast, Tensor*(Context*, Tensor*, int));
TIGHTKV_GGML(get_rows, Tensor*(Context*, Tensor*, Tensor*));
TIGHTKV_GGML(soft_max_ext, Tensor*(Context*, Tensor*, Tensor*, float, float));
TIGHTKV_GGML(mul_mat, Tensor*(Context*, Tensor*, Tensor*));
TIGHTKV_GGML(rope, Tensor*(Context*, Tensor*, Tensor*, int, int));
TIGHTKV_GGML(set_rows, Tensor*(Context*, Tensor*, Tensor*, Tensor*));
TIGHTKV_GGML(flash_attn_ext,
             Tensor*(Context*, Tensor*, Tensor*, Tensor*, Tensor*, float, float, float));
TIGHTKV_GGML(flash_attn_ext_add_sinks, void(Tensor*, Tensor*));
TIGHTKV_GGML(custom_4d,
             Tensor*(Context*, int, std::int64_t, std::int64_t, std::int64_t, std::int64_t,
                     Tensor**, int, decltype(CustomParams::run), int, void*));
TIGHTKV_GGML(new_graph_custom, Graph*(Context*, std::size_t, bool));
TIGHTKV_GGML(graph_add_node, void(Graph*, Tensor*));
TIGHTKV_GGML(graph_n_nodes, int(Graph*));
TIGHTKV_GGML(graph_nodes, Tensor**(Graph*));

TIGHTKV_GGML(backend_dev_count, std::size_t());
TIGHTKV_GGML(backend_dev_get, Device*(std::size_t));
TIGHTKV_GGML(backend_dev_by_type, Device*(int));
TIGHTKV_GGML(backend_dev_type, int(Device*));
TIGHTKV_GGML(backend_dev_name, const char*(Device*));
TIGHTKV_GGML(backend_dev_backend_reg, Registry*(Device*));
TIGHTKV_GGML(backend_dev_init, Backend*(Device*, const char*));
TIGHTKV_GGML(backend_reg_get_proc_address, void*(Registry*, const char*));
TIGHTKV_GGML(backend_graph_compute, Status(Backend*, Graph*));
TIGHTKV_GGML(backend_free, void(Backend*));
TIGHTKV_GGML(backend_cpu_buffer_type, BufferType*());
TIGHTKV_GGML(backend_buft_alloc_buffer, Buffer*(BufferType*, std::size_t));
TIGHTKV_GGML(backend_buffer_get_base, void*(Buffer*));
TIGHTKV_GGML(backend_buffer_get_size, std::size_t(Buffer*));
TIGHTKV_GGML(backend_buffer_free, void(Buffer*));
TIGHTKV_GGML(backend_buffer_get_usage, int(Buffer*));
TIGHTKV_GGML(backend_buffer_is_host, bool(Buffer*));
TIGHTKV_GGML(backend_buffer_name, const char*(Buffer*));
TIGHTKV_GGML(backend_synchronize, void(Backend*));
TIGHTKV_GGML(backend_tensor_get, void(const Tensor*, void*, std::size_t, std::size_t));
TIGHTKV_GGML(backend_tensor_set, void(Tensor*, const void*, std::size_t, std::size_t));
