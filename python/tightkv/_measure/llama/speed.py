"""Speed and memory at each depth of context, and the time to read a whole prompt."""

import math
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from operator import methodcaller
from pathlib import Path

from tightkv._measure.llama.caches import F16, F16_UNFUSED, Q4_0, Q8_0, CacheKind, tight
from tightkv._measure.llama.process import Process, started
from tightkv._measure.llama.rows import Measure, Row, rate
from tightkv._measure.llama.session import BATCH, Session
from tightkv._measure.timing import Contestant, Result, Stopwatch, race

_KINDS = (F16, F16_UNFUSED, Q8_0, Q4_0, tight("int8"), tight("int4"))

_TURN_SECONDS = 0.25  # Of decoding, but at least one token and at most the next.
_MOST_TOKENS_PER_TURN = 16
_READ_BATCH = 128
_DEEPEST_QUANTIZED_READ = 4096  # Beyond it, stock q8_0 and q4_0 take half a minute for a batch.
_SAVED_DEPTH = 16_000  # Saving is timed at the nearest depth.
_WARM_UP = 2  # Tokens.
_SPARE_TOKENS = 2048  # Of a text, for what is timed past the deepest context.


@dataclass(frozen=True)
class Speed:
    model: Path
    threads: int
    rounds: int
    note: Callable[[str], None]
    text: str = ""  # Without one, the tokens are random, and no values are skipped.

    def run(self, depths: Sequence[int], prompt: int) -> Iterator[list[Row]]:
        # A state keeps its format, so each needs its own. Stock f16 takes int8's, since tightkv
        # reads a long text much sooner than llama.cpp does.
        with started(self.model, [kind for kind in _KINDS if kind.format], self.threads) as readers:
            yield from self._run(readers, depths, prompt)

    def _run(
        self, readers: list[Process], depths: Sequence[int], prompt: int
    ) -> Iterator[list[Row]]:
        longest = readers[0].call(Session.trained_length)
        fitting = sorted({depth for depth in depths if depth < longest})
        if not fitting:
            raise ValueError(f"the model reads {longest:,} tokens; give --depths below that")
        if max(depths) >= longest:
            self.note(f"The model reads {longest:,} tokens, so deeper contexts are left out.")
        saved = min(fitting, key=lambda depth: abs(depth - _SAVED_DEPTH))
        tokens = self._tokens(readers[0], max(*fitting, min(prompt, longest)))
        for reader in readers if tokens else []:
            reader.call(Session.open, fitting[-1] + 1)
            reader.call(Session.follow, tokens)
        for depth in fitting:
            yield from self._at_depth(readers, tokens, depth, save=depth == saved and depth > 0)
        if prompt:
            yield self._whole_prompt(tokens, min(prompt, longest))

    def _tokens(self, reader: Process, needed: int) -> list[int]:
        if not self.text:
            self.note("Without --text the context is made up, so int4 is timed skipping no values.")
            return []
        tokens: list[int] = reader.call(Session.encode, self.text)
        if len(tokens) < needed:
            raise ValueError(
                f"the text has {len(tokens):,} tokens, but {needed:,} are to be read; "
                "give a longer one, or lower --depths and --tokens"
            )
        return tokens[: needed + _SPARE_TOKENS]

    @property
    def _kinds(self) -> list[CacheKind]:
        return [replace(k, may_skip=bool(self.text)) if k.format else k for k in _KINDS]

    @property
    def _slow_rounds(self) -> int:
        return max(1, self.rounds // 5)

    def _at_depth(
        self, readers: list[Process], text: list[int], depth: int, save: bool
    ) -> Iterator[list[Row]]:
        growth = (self.rounds + 1) * _MOST_TOKENS_PER_TURN + self._slow_rounds * _READ_BATCH
        with started(self.model, self._kinds, self.threads) as processes:
            self._warm_up(processes, text)
            if depth:
                yield self._fill(readers, processes, depth, growth)
            if save:
                yield from self._saving(processes, depth)
            yield self._decoding(processes, depth)
            if depth > _DEEPEST_QUANTIZED_READ:
                yield self._reading([p for p in processes if p.kind.type == "f16"], depth)
            else:
                yield self._reading(processes, depth)
            self._check(processes)

    def _warm_up(self, processes: Sequence[Process], text: list[int]) -> None:
        """Brings the weights into memory."""
        for process in processes:
            process.call(Session.open, _READ_BATCH)
            process.call(Session.follow, text)
            process.call(Session.generate, _WARM_UP)
        self._check(processes)

    def _check(self, processes: Sequence[Process]) -> None:
        for process in processes:
            for line in process.check_cache():
                self.note(line)

    def _fill(
        self, readers: list[Process], processes: Sequence[Process], depth: int, growth: int
    ) -> list[Row]:
        """Takes the caches to this depth, and returns the memory that each needs there."""
        sizes = {}
        for process in processes:
            with tempfile.TemporaryDirectory(prefix="tightkv-") as folder:
                state = Path(folder, "state")
                self._write_state(readers, process.kind, depth, state)
                sizes[process] = _restore(process, state, depth, growth)
        return [Row(Measure.MEMORY, depth, p.kind.name, sizes[p] / 1e6) for p in processes]

    def _write_state(self, readers: list[Process], kind: CacheKind, depth: int, path: Path) -> None:
        if self.text and (kind.format or kind == F16):
            reader = next(r for r in readers if r.kind.format == (kind.format or "int8"))
            return reader.call(Session.write_text_state, depth, path)
        with started(self.model, [kind], self.threads) as (writer,):
            return writer.call(Session.write_tiled_state, depth, path)

    def _saving(self, processes: Sequence[Process], depth: int) -> Iterator[list[Row]]:
        for process in processes:
            process.call(Session.reserve_state)
        for measure, method in (
            (Measure.SAVING, Session.save_state),
            (Measure.RESTORING, Session.restore_state),
        ):
            results = self._race(processes, methodcaller("call", method), self._slow_rounds)
            yield [Row(measure, depth, r.contestant, r.ms, r.quartiles_ms) for r in results]

    def _decoding(self, processes: Sequence[Process], depth: int) -> list[Row]:
        counts = {process: _tokens_per_turn(process) for process in processes}

        def turn(process: Process) -> None:
            process.call(Session.generate, counts[process], afresh=depth == 0)

        results = self._race(processes, turn, self.rounds)
        return [
            rate(Measure.DECODING, depth, result, count)
            for result, count in zip(results, counts.values(), strict=True)
        ]

    def _reading(self, processes: Sequence[Process], depth: int) -> list[Row]:
        def turn(process: Process) -> None:
            process.call(Session.read_on, _READ_BATCH, afresh=depth == 0)

        results = self._race(processes, turn, self._slow_rounds if depth else self.rounds // 2 + 1)
        return [rate(Measure.READING, depth, result, _READ_BATCH) for result in results]

    def _whole_prompt(self, text: list[int], tokens: int) -> list[Row]:
        """The contestants take turns by the batch."""
        kinds = [kind for kind in self._kinds if kind.type == "f16"]
        seconds = {kind.name: 0.0 for kind in kinds}
        with started(self.model, kinds, self.threads) as processes:
            self._warm_up(processes, text)
            for process in processes:
                process.call(Session.open, tokens)
            for start in range(0, tokens, BATCH):
                count = min(BATCH, tokens - start)
                for result in self._race(
                    processes, methodcaller("call", Session.read_on, count), 1
                ):
                    seconds[result.contestant] += result.ms / 1e3
            self._check(processes)
        return [
            Row(Measure.PROMPT, tokens, name, tokens / total) for name, total in seconds.items()
        ]

    def _race(
        self, processes: Sequence[Process], turn: Callable[[Process], None], rounds: int
    ) -> list[Result]:
        def contestant(process: Process) -> Contestant:
            return Contestant(process.kind.name, lambda _: turn(process), 0)

        return race("llama-cpp", "", [contestant(process) for process in processes], rounds)


def _restore(process: Process, state: Path, depth: int, growth: int) -> int:
    """Returns the resident bytes that the state adds to a nearly empty context's."""
    empty = process.call(Session.resident_bytes)
    # A stock cache is resident at its whole capacity, so it is weighed with none to spare.
    process.call(Session.open, depth + 1)
    process.call(Session.load_state, state)
    process.call(Session.generate, 1)  # A new context has pages only from its first batch on.
    full = process.call(Session.resident_bytes)
    process.call(Session.open, depth + 1 + growth)
    process.call(Session.load_state, state)
    process.call(Session.generate, 1)
    return full - empty


def _tokens_per_turn(process: Process) -> int:
    process.call(Session.generate, 1)
    with Stopwatch() as step:
        process.call(Session.generate, 1)
    return min(math.ceil(_TURN_SECONDS / step.seconds), _MOST_TOKENS_PER_TURN)
