"""llama.cpp in a process of its own, since the plugin cannot be unloaded once it is in."""

import contextlib
import functools
import os
import pickle
import re
import select
import subprocess
import sys
import tempfile
from pathlib import Path

WORKER = Path(__file__).with_name("llama_worker.py")
# Seconds without an answer, after which a child counts as hung.
PATIENCE = 120
VARIABLES = [
    f"TIGHTKV_{name}"
    for name in (
        "FORMAT",
        "VALUE_FORMAT",
        "RECENT",
        "SKIP_VALUES",
        "WORKING_SET",
        "STORE",
        "STORE_SIZE",
    )
]


def memory(pid, field):
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1])


def bytes_read_by(pid):
    """How many bytes a process has read."""
    return int(re.search(r"rchar: (\d+)", Path(f"/proc/{pid}/io").read_text())[1])


def clean_environment():
    """Ours, without anything that configures llama.cpp or the plugin."""
    settings = (*VARIABLES, "GGML_", "LLAMA_ARG_")
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(settings)}
    # Idle threads that spin would starve the other process on a small machine.
    quiet = {
        "OMP_WAIT_POLICY": "passive",
        "OPENBLAS_NUM_THREADS": "1",
        "MKL_NUM_THREADS": "1",
        "GGML_NO_BACKTRACE": "1",
    }
    return inherited | quiet


class Process:
    """A child whose standard error is kept."""

    def __init__(self, command, environment=None, **streams):
        self.folder = tempfile.TemporaryDirectory()
        self.log = Path(self.folder.name, "stderr")
        with self.log.open("ab") as log:
            environment = clean_environment() | (environment or {})
            self.child = subprocess.Popen(command, env=environment, stderr=log, **streams)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()

    def alive(self):
        return self.child.poll() is None

    def stop(self):
        self.child.kill()
        self.child.wait()
        for pipe in filter(None, [self.child.stdin, self.child.stdout]):
            with contextlib.suppress(BrokenPipeError):
                pipe.close()
        self.folder.cleanup()

    def errors(self, start=0):
        with self.log.open("rb") as log:
            log.seek(start)
            return log.read().decode(errors="replace")

    def plugin_lines(self, start=0):
        # llama.cpp leaves some of its own lines unfinished, such as its progress dots.
        return re.findall(r"tightkv: .*", self.errors(start))

    def obituary(self):
        return f"llama.cpp ended with status {self.child.wait()}:\n{self.errors()[-3000:]}"

    def resident_bytes(self):
        """Anonymous memory alone, as the code and weights that are paged in vary."""
        assert self.alive(), self.obituary()
        return memory(self.child.pid, "RssAnon") + memory(self.child.pid, "RssShmem")


class Worker(Process):
    """Runs `llama_worker.py`."""

    def __init__(self, *, plugin, environment=None, future=None):
        """`future` names a function of `future_ggml.py`."""
        kind = f"plugin:{future}" if future else "plugin" if plugin else "stock"
        command = [sys.executable, WORKER, kind]
        super().__init__(command, environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    def call(self, method, *arguments):
        try:
            pickle.dump((method, arguments), self.child.stdin)
            self.child.stdin.flush()
            if not select.select([self.child.stdout], [], [], PATIENCE)[0]:
                self.child.kill()
            return pickle.load(self.child.stdout)
        except (EOFError, BrokenPipeError):
            raise RuntimeError(self.obituary()) from None


class Context:
    """Stands for a `llama_worker.Context`. Capitalized options set the plugin's variables."""

    def __init__(self, worker, path, **options):
        self.worker = worker
        self.lines = []  # What the plugin has printed during calls on this context.
        variables = [name for name in options if name.isupper()]
        settings = {f"TIGHTKV_{name}": str(options.pop(name)) for name in variables}
        self.index = self._call("open", path, settings, options)

    def _call(self, *request):
        start = self.worker.log.stat().st_size
        reply = self.worker.call(*request)
        self.lines += self.worker.plugin_lines(start)
        return reply

    def __getattr__(self, method):
        if method.startswith("_"):
            raise AttributeError(method)
        return functools.partial(self._call, "on_context", self.index, method)

    def logits(self, entries, outputs=None):
        status, logits = self.decode(entries, outputs)
        assert status == 0, f"llama_decode returned {status}:\n{self.worker.errors()[-2000:]}"
        return logits
