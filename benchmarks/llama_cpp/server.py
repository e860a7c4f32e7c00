"""A llama-server on loopback, with or without the plugin."""

import argparse
import contextlib
import json
import re
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any


class Server:
    def __init__(self, port: int, log: Path) -> None:
        self._port, self._log = port, log

    def call(self, path: str, body: dict[str, Any] | None = None) -> Any:
        data = None if body is None else json.dumps(body).encode()
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(f"http://127.0.0.1:{self._port}{path}", data) as reply:
            return json.load(reply)

    def tokens_of(self, text: Path, count: int) -> list[int]:
        tokens: list[int] = self.call("/tokenize", {"content": text.read_text()[: 8 * count]})[
            "tokens"
        ]
        if len(tokens) < count:
            raise SystemExit(f"{text} has {len(tokens):,} tokens, and {count:,} are needed")
        return tokens[:count]

    def ask(self, prompt: list[int], answer: Sequence[int] = (), **options: Any) -> float:
        """Returns the seconds to the first token. A grammar dictates any further `answer`."""
        start = time.perf_counter()
        request = {"prompt": prompt, "n_predict": max(len(answer), 1), "temperature": 0} | options
        if answer:
            request["grammar"] = "root ::= " + " ".join(f"<[{token}]>" for token in answer)
        timings = self.call("/completion", request)["timings"]
        return time.perf_counter() - start - (float(timings["predicted_ms"]) / 1e3 if answer else 0)

    def reused_tokens(self) -> int:
        counts = re.findall(r"tightkv: reused ([\d,]+)", self._log.read_text(errors="replace"))
        return sum(int(count.replace(",", "")) for count in counts)


def parser_for(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("server", type=Path, help="a llama-server that was built for this CPU")
    parser.add_argument("model", type=Path)
    parser.add_argument("text", type=Path)
    parser.add_argument("--format", default="int4")
    return parser


@contextlib.contextmanager
def serving(
    arguments: argparse.Namespace,
    flags: Sequence[object],
    store: Path | None = None,
    working_set: float = 1,
) -> Iterator[Server]:
    """With no store, it is stock."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    options = ["--format", arguments.format, "--store", store]
    options += ["--working-set", working_set] if working_set < 1 else []
    run = [sys.executable, "-m", "tightkv", "run", *options, "--"]
    command = [
        *(run if store else []),
        arguments.server,
        "-m",
        arguments.model,
        "--port",
        port,
        *flags,
    ]
    with (
        tempfile.NamedTemporaryFile() as log,
        subprocess.Popen(list(map(str, command)), stdout=log, stderr=log) as child,
    ):
        server = Server(port, Path(log.name))
        try:
            while not _is_ready(server):
                if child.poll() is not None:
                    raise SystemExit(Path(log.name).read_text(errors="replace")[-2000:])
                time.sleep(0.05)
            yield server
        finally:
            child.terminate()


def _is_ready(server: Server) -> bool:
    try:
        return bool(server.call("/health"))
    except OSError:
        return False
