"""A program that calls llama.cpp's C API, as `llama_process.py` tells it to through a pipe."""

import ctypes
import functools
import os
import pickle
import resource
import sys

import llama_cpp as api
import numpy as np

import future_ggml
from llama_process import VARIABLES, memory

TYPES = {"f32": 0, "f16": 1, "q4_0": 2, "q4_1": 3, "q5_0": 6, "q5_1": 7, "q8_0": 8}
TYPES |= {"iq4_nl": 20, "bf16": 30, "f8_e4m3": 43}
FLASH_ATTENTION = {"auto": -1, "off": 0, "on": 1}


def watcher(kind):
    """Has ggml compute a graph node by node, and perhaps read the cache as another device does.

    A `kind` such as "kq-1" names the only node to stop at.
    """
    library = api.llama_cpp._lib
    library.ggml_op_desc.restype = library.ggml_get_name.restype = ctypes.c_char_p

    @api.ggml_backend_sched_eval_callback
    def watch(address, ask, _):
        node = ctypes.c_void_p(address)
        if ask and "-" in kind:
            return library.ggml_get_name(node) == kind.encode()
        is_view = library.ggml_op_desc(node) == b"PERMUTE"
        if kind == "reading" and not ask and is_view and b"cache_" in library.ggml_get_name(node):
            size = ctypes.c_size_t(library.ggml_nbytes(node))
            rows = np.empty(size.value // 2, np.float16)
            library.ggml_backend_tensor_get(node, rows.ctypes, ctypes.c_size_t(0), size)
            watch.views.append(rows)
        return True

    watch.views = []
    return watch


class Context:
    def __init__(self, path, *, threads=1, flash="on", type_k="f16", type_v="f16", **options):
        params = api.llama_context_default_params()
        if watch := options.pop("watch", None):
            params.cb_eval = self.watcher = watcher(watch)
        model_params = api.llama_model_default_params()
        for name, value in options.pop("model", {}).items():
            assert hasattr(model_params, name), name
            setattr(model_params, name, value)
        options = {
            "n_ctx": 1024 * options.get("n_seq_max", 1),
            "n_ubatch": 96,
            "n_threads": threads,
            "n_threads_batch": threads,
            "flash_attn_type": FLASH_ATTENTION[flash],
            "type_k": TYPES[type_k],
            "type_v": TYPES[type_v],
        } | options
        for name, value in options.items():
            assert hasattr(params, name), name
            setattr(params, name, value)
        self.model = api.llama_model_load_from_file(bytes(path), model_params)
        self.adapter = None
        assert self.model, f"llama.cpp cannot load {path}"
        self.context = api.llama_init_from_model(self.model, params)
        assert self.context, f"llama.cpp cannot make a context with {options}"
        self.memory = api.llama_get_memory(self.context)
        self.vocabulary = api.llama_vocab_n_tokens(api.llama_model_get_vocab(self.model))

    def close(self):
        if self.context:
            api.llama_free(self.context)
            api.llama_model_free(self.model)
            self.context = None

    def decode(self, entries, outputs=None, call=api.llama_decode):
        """Takes (token, sequences) pairs. Returns the status, and the logits if that is 0.

        `outputs` lists the indices of the tokens whose logits are wanted, by default all.
        """
        outputs = range(len(entries)) if outputs is None else outputs
        batch = api.llama_batch_init(len(entries), 0, max(len(seqs) for _, seqs in entries))
        batch.n_tokens = len(entries)
        ends = {seq: self.end(seq) for seq in {seq for _, seqs in entries for seq in seqs}}
        for i, (token, seqs) in enumerate(entries):
            batch.token[i], batch.pos[i], batch.logits[i] = token, ends[seqs[0]], i in outputs
            batch.n_seq_id[i] = len(seqs)
            for j, seq in enumerate(seqs):
                batch.seq_id[i][j] = seq
                ends[seq] += 1
        status = call(self.context, batch)
        api.llama_batch_free(batch)
        if status != 0:
            return status, None
        rows = (api.llama_get_logits_ith(self.context, i) for i in outputs)
        return 0, np.array([np.ctypeslib.as_array(row, (self.vocabulary,)) for row in rows])

    def decode_or_abort(self, entries, checks):
        """Aborts once ggml has asked `checks` times. Returns the status and how often it asked."""
        asked = 0

        @api.ggml_abort_callback
        def abort(_):
            nonlocal asked
            asked += 1
            return asked > checks

        api.llama_set_abort_callback(self.context, abort, None)
        status, _ = self.decode(entries)
        api.llama_set_abort_callback(self.context, api.ggml_abort_callback(), None)
        return status, asked

    def decode_as_ggml_throws(self, entries):
        """Calls throwing_new.cpp."""
        catching = ctypes.CDLL(None).call_with_failing_new
        catching.argtypes = [ctypes.c_void_p, ctypes.c_void_p, api.llama_batch]
        return self.decode(entries, call=functools.partial(catching, api.llama_decode))[0]

    def decode_image(self, seed, side, seq=0):
        """So many rows and columns of random embeddings, whose positions suit M-RoPE too."""
        count, width, start = side * side, api.llama_model_n_embd(self.model), self.end(seq)
        batch = api.llama_batch_init(4 * count, width, 1)
        batch.n_tokens = count
        numbers = np.random.default_rng(seed).standard_normal(count * width)
        np.ctypeslib.as_array(batch.embd, numbers.shape)[:] = numbers
        index = np.arange(count)
        in_grid = api.llama_model_rope_type(self.model) == api.LLAMA_ROPE_TYPE_MROPE
        sections = [0 * index, index // side, index % side, 0 * index] if in_grid else [index] * 4
        np.ctypeslib.as_array(batch.pos, (4, count))[:] = start + np.array(sections)
        for i in range(count):
            batch.n_seq_id[i], batch.seq_id[i][0], batch.logits[i] = 1, seq, False
        assert api.llama_decode(self.context, batch) == 0
        api.llama_batch_free(batch)

    def set_adapter(self, path, scale):
        """Frees the one before it."""
        api.llama_set_adapters_lora(self.context, None, 0, None)
        if self.adapter:
            api.llama_adapter_lora_free(self.adapter)
        self.adapter = api.llama_adapter_lora_init(self.model, bytes(path))
        adapters = (api.llama_adapter_lora_p_ctypes * 1)(self.adapter)
        assert (
            api.llama_set_adapters_lora(self.context, adapters, 1, (ctypes.c_float * 1)(scale)) == 0
        )

    def set_control_vector(self, value):
        width, layers = api.llama_model_n_embd(self.model), api.llama_model_n_layer(self.model)
        numbers = (ctypes.c_float * (width * layers))(*[value] * (width * layers))
        assert (
            api.llama_set_adapter_cvec(self.context, numbers, len(numbers), width, 1, layers) == 0
        )

    def views_read(self):
        views, self.watcher.views = self.watcher.views, []
        return views

    def end(self, seq=0):
        return api.llama_memory_seq_pos_max(self.memory, seq) + 1

    def remove(self, seq, start=-1, stop=-1):
        assert api.llama_memory_seq_rm(self.memory, seq, start, stop)

    def copy(self, source, target, start=-1, stop=-1):
        api.llama_memory_seq_cp(self.memory, source, target, start, stop)

    def keep(self, seq):
        api.llama_memory_seq_keep(self.memory, seq)

    def move(self, seq, start, stop, distance):
        api.llama_memory_seq_add(self.memory, seq, start, stop, distance)

    def divide(self, seq, start, stop, divisor):
        api.llama_memory_seq_div(self.memory, seq, start, stop, divisor)

    def clear(self, data):
        api.llama_memory_clear(self.memory, data)

    def set_causal(self, causal):
        api.llama_set_causal_attn(self.context, causal)

    def set_threads(self, decoding, batches):
        api.llama_set_n_threads(self.context, decoding, batches)

    def save(self, seq=None):
        """The state of one sequence, or of the whole context."""
        if seq is None:
            state = (ctypes.c_uint8 * api.llama_state_get_size(self.context))()
            size = api.llama_state_get_data(self.context, state, len(state))
        else:
            state = (ctypes.c_uint8 * api.llama_state_seq_get_size(self.context, seq))()
            size = api.llama_state_seq_get_data(self.context, state, len(state), seq)
        assert size > 0
        return bytes(state)[:size]

    def restore(self, state, seq=None):
        state = (ctypes.c_uint8 * len(state)).from_buffer_copy(state)
        if seq is None:
            assert api.llama_state_set_data(self.context, state, len(state)) == len(state)
        else:
            assert api.llama_state_seq_set_data(self.context, state, len(state), seq) == len(state)

    def save_on_device(self, seq):
        flags = api.LLAMA_STATE_SEQ_FLAGS_ON_DEVICE
        state = (ctypes.c_uint8 * api.llama_state_seq_get_size_ext(self.context, seq, flags))()
        assert api.llama_state_seq_get_data_ext(self.context, state, len(state), seq, flags)
        return bytes(state)

    def restore_on_device(self, state, seq):
        flags = api.LLAMA_STATE_SEQ_FLAGS_ON_DEVICE
        state = (ctypes.c_uint8 * len(state)).from_buffer_copy(state)
        assert api.llama_state_seq_set_data_ext(self.context, state, len(state), seq, flags)

    def save_file(self, path, seq=None):
        tokens = (api.llama_token * 1)(), 1
        if seq is None:
            assert api.llama_state_save_file(self.context, bytes(path), *tokens)
        else:
            assert api.llama_state_seq_save_file(self.context, bytes(path), seq, *tokens)

    def load_file(self, path, seq=None):
        """Returns whether llama.cpp took it."""
        tokens = (api.llama_token * 1)(), 1, ctypes.pointer(ctypes.c_size_t())
        if seq is None:
            return api.llama_state_load_file(self.context, bytes(path), *tokens)
        return api.llama_state_seq_load_file(self.context, bytes(path), seq, *tokens) != 0


class Worker:
    def __init__(self, kind):
        if backend := os.environ.get("OTHER_BACKEND"):
            assert self.load_backend(backend)
        if kind.startswith("plugin"):
            import tightkv.llama_cpp

            if kind != "plugin":
                getattr(future_ggml, kind.removeprefix("plugin:"))(api.llama_cpp._lib)
            try:
                tightkv.llama_cpp.enable()
            except RuntimeError:
                assert kind != "plugin"
        self.contexts = []
        api.llama_backend_init()

    def load_backend(self, path):
        load = api.llama_cpp._lib["ggml_backend_load"]
        load.restype = ctypes.c_void_p
        return bool(load(os.fsencode(path)))

    def open(self, path, settings, options):
        """The plugin reads `settings` from the environment whenever llama.cpp makes a cache."""
        for name in VARIABLES:
            os.environ.pop(name, None)
        os.environ.update(settings)
        self.contexts.append(Context(path, **options))
        return len(self.contexts) - 1

    def fail_allocation(self, number):
        """Calls failing_malloc.c, for the plugin's code."""
        with open("/proc/self/maps") as maps:
            [code] = [line for line in maps if "libggml-tightkv" in line and "r-xp" in line]
        begin, end = (ctypes.c_size_t(int(part, 16)) for part in code.split()[0].split("-"))
        return ctypes.CDLL(None).fail_allocation(begin, end, ctypes.c_long(number))

    def limit_address_space(self, spare_bytes=None):
        """To so much more than is in use, or not at all."""
        _, most = resource.getrlimit(resource.RLIMIT_AS)
        limit = most if spare_bytes is None else memory("self", "VmSize") + spare_bytes
        resource.setrlimit(resource.RLIMIT_AS, (limit, most))

    def fork(self):
        """A child that waits until the worker ends."""
        parent_alive, held = os.pipe()
        if os.fork() == 0:
            os.close(held)
            os.read(parent_alive, 1)
            os._exit(0)

    def on_context(self, index, method, *arguments):
        return getattr(self.contexts[index], method)(*arguments)


def main():
    # Whatever a library prints must stay out of the replies.
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    worker = Worker(sys.argv[1])
    while sys.stdin.buffer.peek(1):
        method, arguments = pickle.load(sys.stdin.buffer)
        pickle.dump(getattr(worker, method)(*arguments), replies)
        replies.flush()


if __name__ == "__main__":
    main()
