"""A session in a process of its own, since the plugin takes over a whole process."""

import multiprocessing
import os
import re
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeVar

from tightkv._measure.llama.caches import CacheKind
from tightkv._measure.llama.session import LlamaError, Session

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")

_session: Session  # In the child.


class Process:
    """`process.call(Session.generate, 8)` runs that method in the child, and waits."""

    def __init__(self, kind: CacheKind, pool: ProcessPoolExecutor, log: Path) -> None:
        self.kind = kind
        self._pool, self._log = pool, log

    def call(
        self,
        method: Callable[Concatenate[Session, _Arguments], _Result],
        *arguments: _Arguments.args,
        **keywords: _Arguments.kwargs,
    ) -> _Result:
        result: _Result = self._result(_call, method, arguments, keywords)
        return result

    def check_cache(self) -> list[str]:
        """After a batch, raises unless the right cache served it. Returns the plugin's lines."""
        lines = list(dict.fromkeys(self._logged(r"tightkv: .*")))
        served = any(line.startswith("tightkv: serving") for line in lines)
        if self.kind.format and not served:
            said = " ".join(lines) or "It printed nothing."
            raise ValueError(f"the plugin did not serve the cache, so nothing is compared. {said}")
        if served and not self.kind.format:
            raise ValueError(
                f"the plugin took over {self.kind.name} too; "
                "run this without `tightkv run`, LD_PRELOAD or GGML_BACKEND_PATH"
            )
        return lines

    def _result(self, function: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return self._pool.submit(function, *arguments).result()
        except (LlamaError, RuntimeError) as error:
            ended = isinstance(error, BrokenProcessPool)
            what = "llama.cpp crashed, or ran out of memory" if ended else error
            reasons = self._logged(r"(?i).*(?:error|fail|tightkv: (?!serving)).*")[:3]
            raise ValueError(" | ".join([f"{self.kind.name}: {what}", *reasons])) from error

    def _logged(self, pattern: str) -> list[str]:
        """The log quotes the model's file, whose text must not drive the terminal."""
        found = re.findall(pattern, self._log.read_text(errors="replace"))
        return [ascii(line[:400])[1:-1].replace("\\'", "'") for line in found]


@contextmanager
def started(model: Path, kinds: Sequence[CacheKind], threads: int) -> Iterator[list[Process]]:
    with ExitStack() as stack:
        processes = []
        for kind in kinds:
            log = Path(stack.enter_context(tempfile.NamedTemporaryFile(prefix="tightkv-")).name)
            pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _set_up, (log,))
            processes.append(Process(kind, stack.enter_context(pool), log))
            pool.submit(os.getpid)  # Starts it now, so that all import side by side.
        for process in processes:
            process._result(_load, model, process.kind, threads)
        yield processes


def default_threads() -> int:
    """One for each physical core, as llama.cpp's own programs take."""
    if sys.platform == "darwin":
        import psutil

        return psutil.cpu_count(logical=False) or 1
    cpus = (Path(f"/sys/devices/system/cpu/cpu{cpu}") for cpu in os.sched_getaffinity(0))
    siblings = (cpu / "topology/thread_siblings" for cpu in cpus)
    return len({path.read_text() if path.exists() else path for path in siblings})


def _set_up(log: Path) -> None:
    with log.open("ab") as file:
        os.dup2(file.fileno(), 2)
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _load(model: Path, kind: CacheKind, threads: int) -> None:
    global _session
    _session = Session(model, kind, threads)


def _call(method: Callable[..., Any], arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    return method(_session, *arguments, **keywords)
