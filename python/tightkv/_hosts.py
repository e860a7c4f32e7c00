"""The user's running programs that have the llama.cpp plugin, and what it holds in each.

The plugin keeps its figures in a file in memory, which ends with its process. So there is nothing
to clean up, and nothing is left of a process that was killed.
"""

import contextlib
import os
import re
import struct
import sys
from dataclasses import dataclass
from pathlib import Path

from tightkv._core import FORMATS

_LINK = "/memfd:tightkv-status (deleted)"
# See integrations/llama_cpp/plugin/status.cpp.
_RECORD = struct.Struct("=8q")


@dataclass(frozen=True)
class Host:
    pid: int
    program: str
    format: str | None
    value_format: str | None
    layers: int
    tokens: int
    bytes: int
    float16_bytes: int
    reused_tokens: int


def running_hosts() -> list[Host]:
    if sys.platform != "linux":
        raise OSError(f"the llama.cpp plugin is for Linux, and this is {sys.platform}")
    hosts = []
    for process in Path("/proc").glob("[0-9]*"):
        # It may end at any moment.
        with contextlib.suppress(OSError):
            if process.stat().st_uid == os.geteuid() and (host := _host_in(process)):
                hosts.append(host)
    return sorted(hosts, key=lambda host: host.pid)


def _host_in(process: Path) -> Host | None:
    for descriptor in (process / "fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            if os.readlink(descriptor) == _LINK and (host := _read(process, descriptor)):
                return host
    return None


def _read(process: Path, descriptor: Path) -> Host | None:
    with descriptor.open("rb") as file:
        record = file.read(_RECORD.size)
    if len(record) < _RECORD.size:
        return None
    writer, keys, values, layers, *figures = _RECORD.unpack(record)
    # A child of fork() has its parent's file too. In a container, a process has several numbers.
    numbers = re.findall(rb"^(?:NSpid|Pid):.*\b(\d+)$", (process / "status").read_bytes(), re.M)
    if writer != int(numbers[-1]):
        return None
    program = os.fsdecode((process / "comm").read_bytes()).removesuffix("\n")
    names = dict(enumerate(FORMATS)) if layers else {}
    return Host(int(process.name), program, names.get(keys), names.get(values), layers, *figures)
