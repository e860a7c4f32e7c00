"""One model and one context, on llama.cpp's C interface.

`llama_cpp.Llama` would hold logits of its own, and cannot make a second context for a model.
"""

import ctypes
import mmap
import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import llama_cpp
import numpy as np
from numpy.typing import NDArray

import tightkv.llama_cpp
from tightkv._measure.llama.caches import CacheKind
from tightkv._measure.llama.vocabulary import Vocabulary

BATCH = 512  # The most tokens in one call, which is llama.cpp's own default.
# A tile is one page of tightkv's, which starts after the sinks and is sealed once it is old.
_TILE = 64
_SINKS = 4
_TOKENS_TO_SEAL_A_TILE = 256


class LlamaError(ValueError):
    """A call failed, for a reason that is in llama.cpp's log."""


class Session:
    def __init__(self, model: Path, kind: CacheKind, threads: int) -> None:
        if kind.format:
            os.environ.pop("TIGHTKV_STORE", None)  # It would make reading seem to take no time.
            tightkv.llama_cpp.enable(kind.format, working_set=kind.working_set, store=kind.store)
        if not kind.may_skip:
            os.environ["TIGHTKV_SKIP_VALUES"] = "0"
        llama_cpp.llama_backend_init()
        options = llama_cpp.llama_model_default_params()
        options.n_gpu_layers = 0
        self._model = llama_cpp.llama_model_load_from_file(os.fsencode(model), options)
        if not self._model:
            raise LlamaError(f"cannot load {str(model)!r}; check that the file is whole")
        self._kind, self._threads = kind, threads
        self._vocabulary = Vocabulary(self._model)
        self._batch = llama_cpp.llama_batch_init(BATCH, 0, 1)
        self._context: Any = None
        self._memory: Any = None
        self._sequence = 0
        self._length = 0
        self._spare: tuple[Any, Any, int] = None, None, 0
        self._next_token = 0
        self._state = bytearray()
        self._text: Sequence[int] = ()

    def trained_length(self) -> int:
        return int(llama_cpp.llama_model_n_ctx_train(self._model))

    def encode(self, text: str) -> list[int]:
        return self._vocabulary.encode(text)

    def prompt(self, message: str, lead: str) -> list[int]:
        return self._vocabulary.prompt(message, lead)

    def answer(self, tokens: Sequence[int]) -> str:
        return self._vocabulary.answer(tokens)

    def open(self, capacity: int, sequences: int = 1, *, full_windows: bool = False) -> None:
        """Replaces the context by an empty one, for so many tokens."""
        if self._context:
            llama_cpp.llama_free(self._context)
        options = llama_cpp.llama_context_default_params()
        options.n_ctx = capacity
        options.n_batch = options.n_ubatch = BATCH
        options.n_seq_max, options.kv_unified = sequences, sequences > 1
        options.n_threads = options.n_threads_batch = self._threads
        options.type_k = options.type_v = getattr(llama_cpp, f"GGML_TYPE_{self._kind.type.upper()}")
        options.flash_attn_type = int(self._kind.flash_attention)
        options.swa_full = full_windows  # llama.cpp's own programs have it off.
        self._context = llama_cpp.llama_init_from_model(self._model, options)
        if not self._context:
            raise LlamaError(f"cannot make a context of {capacity:,} tokens")
        self._memory = llama_cpp.llama_get_memory(self._context)
        self.switch_to(0, position=0)

    def swap_contexts(self) -> None:
        """Sets this one aside, and goes on with the last that was. At first there is none."""
        own = self._context, self._memory, self._length
        (self._context, self._memory, self._length), self._spare = self._spare, own

    def clear(self) -> None:
        llama_cpp.llama_memory_clear(self._memory, False)
        self._length = 0

    def read(self, tokens: Sequence[int]) -> None:
        """At most `BATCH` tokens."""
        self._next_token = int(self._decode(tokens, outputs=1).argmax())

    def read_prompt(self, tokens: Sequence[int]) -> None:
        """Any number, with logits only at the end, as a server reads one."""
        starts = range(0, len(tokens), BATCH)
        for start in starts[:-1]:
            self._decode(tokens[start : start + BATCH], outputs=0)
        self.read(tokens[starts[-1] :])

    def read_noise(self, count: int) -> None:
        self.read(np.random.default_rng(self._length).choice(self._vocabulary.size, count).tolist())

    def follow(self, tokens: Sequence[int]) -> None:
        """Sets the text for `read_on`."""
        self._text = tokens

    def read_on(self, count: int, *, afresh: bool = False) -> None:
        """The text's tokens for the next positions, or noise if there is no text."""
        if afresh:
            self.clear()
        if not self._text:
            return self.read_noise(count)
        positions = range(self._length, self._length + count)
        return self.read([self._text[position % len(self._text)] for position in positions])

    def logits(self, tokens: Sequence[int]) -> NDArray[np.float32]:
        """Reads the tokens, and returns [tokens][vocabulary]."""
        return self._decode(tokens, outputs=len(tokens)).copy()

    def generate(self, count: int, *, afresh: bool = False) -> list[int]:
        """Greedily, and on past the end of the answer."""
        if afresh:
            self.clear()
        tokens = []
        for _ in range(count):
            tokens.append(self._next_token)
            self.read(tokens[-1:])
        return tokens

    def reply(self, start: int, question: Sequence[int], lead: Sequence[int], most: int) -> str:
        """To a question that goes at position `start`. The answer's `lead` is decoded too."""
        self.remove(start, -1)
        self.read_prompt(question)
        for token in lead:
            self.read([token])
        return self.answer(self.generate(most))

    def resident_bytes(self) -> int:
        """Without the weights, which the processes share and the system may page in and out."""
        if sys.platform == "darwin":
            import psutil

            return int(psutil.Process().memory_full_info().uss)
        sizes = re.findall(r"Private_\w+: *(\d+) kB", Path("/proc/self/smaps_rollup").read_text())
        return 1024 * sum(map(int, sizes))

    def reserve_state(self) -> None:
        """Makes room for `save_state`, so that saving takes no page faults."""
        self._state = bytearray(llama_cpp.llama_state_seq_get_size(self._context, 0))

    def save_state(self) -> None:
        self._transfer(llama_cpp.llama_state_seq_get_data, self._state)

    def restore_state(self) -> None:
        """Replaces the sequence by what `save_state` saved."""
        self._transfer(llama_cpp.llama_state_seq_set_data, self._state)

    def save_and_restore(self) -> None:
        """As llama-server does to a slot that another conversation takes for a while."""
        self.reserve_state()
        self.save_state()
        self.restore_state()

    def remove(self, start: int, stop: int) -> None:
        """Drops those positions, or with a `stop` of -1 all from `start` on."""
        llama_cpp.llama_memory_seq_rm(self._memory, self._sequence, start, stop)
        self._length = llama_cpp.llama_memory_seq_pos_max(self._memory, self._sequence) + 1

    def shift(self, keep: int, drop: int) -> None:
        """As llama-server does to a full context: drops tokens after the first `keep`."""
        llama_cpp.llama_memory_seq_rm(self._memory, self._sequence, keep, keep + drop)
        llama_cpp.llama_memory_seq_add(self._memory, self._sequence, keep + drop, -1, -drop)
        self._length -= drop

    def group_positions(self, stop: int, group: int) -> None:
        """Gives each `group` of the tokens before `stop` one position, and closes the gap."""
        saved = stop - stop // group
        llama_cpp.llama_memory_seq_div(self._memory, self._sequence, 0, stop, group)
        llama_cpp.llama_memory_seq_add(self._memory, self._sequence, stop, -1, -saved)
        self._length -= saved

    def switch_to(self, sequence: int, *, position: int) -> None:
        """Later tokens and edits go to that sequence. Only the first is ever saved."""
        self._sequence, self._length = sequence, position

    def copy_from(self, sequence: int) -> None:
        llama_cpp.llama_memory_seq_cp(self._memory, sequence, self._sequence, -1, -1)

    def can_shift(self) -> bool:
        return bool(llama_cpp.llama_memory_can_shift(self._memory))

    def write_tiled_state(self, depth: int, path: Path) -> None:
        """Copies of one short state at new positions. Only skipping can tell them from a text."""
        self.open(depth + _TOKENS_TO_SEAL_A_TILE, sequences=2, full_windows=True)
        if not self.can_shift():
            raise ValueError("this model's cache cannot be moved to a depth; use another model")
        self.read_noise(_TOKENS_TO_SEAL_A_TILE)
        self.remove(_SINKS + _TILE, -1)
        self.remove(0, _SINKS)
        self.reserve_state()
        self.save_state()
        self.clear()
        if depth % _TILE:
            self.read_noise(depth % _TILE)
        for start in range(depth % _TILE, depth, _TILE):
            self._transfer(llama_cpp.llama_state_seq_set_data, self._state, sequence=1)
            llama_cpp.llama_memory_seq_add(self._memory, 1, -1, -1, start - _SINKS)
            llama_cpp.llama_memory_seq_cp(self._memory, 1, 0, -1, -1)
            llama_cpp.llama_memory_seq_rm(self._memory, 1, -1, -1)
        self.write_state(path)

    def write_text_state(self, depth: int, path: Path) -> None:
        """Reads the text on to that depth."""
        while self._length < depth:
            self.read_on(min(BATCH, depth - self._length))
        self.write_state(path)

    def write_state(self, path: Path) -> None:
        self.reserve_state()
        self.save_state()
        try:
            path.write_bytes(self._state)
        except OSError as error:
            raise ValueError(
                f"cannot write {str(path)!r}: {error.strerror}; set TMPDIR to another folder"
            ) from None
        self._state = bytearray()

    def load_state(self, path: Path) -> None:
        # llama.cpp's own reader of files would leave its buffer in the resident memory.
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY) as state:
            self._transfer(llama_cpp.llama_state_seq_set_data, state)
        self._length = llama_cpp.llama_memory_seq_pos_max(self._memory, self._sequence) + 1

    def _transfer(self, function: Any, state: bytearray | mmap.mmap, sequence: int = 0) -> None:
        address = ctypes.addressof(ctypes.c_uint8.from_buffer(state))
        data = ctypes.cast(address, ctypes.POINTER(ctypes.c_uint8))
        if function(self._context, data, len(state), sequence) != len(state):
            raise LlamaError(f"cannot save or restore a state of {len(state):,} bytes")

    def _decode(self, tokens: Sequence[int], outputs: int) -> NDArray[np.float32]:
        """A view of the logits of the last `outputs` tokens."""
        assert 0 < len(tokens) <= BATCH
        batch = self._batch
        batch.n_tokens = len(tokens)
        for i, token in enumerate(tokens):
            batch.token[i], batch.pos[i] = token, self._length + i
            batch.n_seq_id[i], batch.seq_id[i][0] = 1, self._sequence
            batch.logits[i] = i >= len(tokens) - outputs
        if status := llama_cpp.llama_decode(self._context, batch):
            raise LlamaError(f"cannot decode after {self._length:,} tokens (status {status})")
        self._length += len(tokens)
        if not outputs:
            return np.empty((0, self._vocabulary.size), np.float32)
        logits = llama_cpp.llama_get_logits(self._context)
        return np.ctypeslib.as_array(logits, (outputs, self._vocabulary.size))
