"""The running programs that have the llama.cpp plugin, and what it holds in each.

The plugin keeps its figures in memory that ends with its process. So there is nothing to clean up,
and nothing is left of a process that was killed. It keeps them twice: in a file that its user finds
through /proc, even in a container, and in a shared segment that its group may read. Ollama runs as
a user of its own, and its installer puts you in that user's group.
"""

import contextlib
import ctypes
import os
import re
import struct
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from tightkv._core import FORMATS

_NAME = "tightkv-status"
_LINK = f"/memfd:{_NAME} (deleted)"
_SEGMENT_START = _NAME.encode().ljust(32, b"\0")
_REMOVED_AND_FOR_GROUP = "1640"
_READ_ONLY = 0o10000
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
        raise OSError(f"the status of hosts is shown only on Linux, and this is {sys.platform}")
    hosts = {}
    for pid, record in (*_records_in_segments(), *_records_in_files()):
        # A process may end at any moment.
        with contextlib.suppress(OSError):
            if host := _host_of(pid, record):
                hosts[pid] = host
    return [hosts[pid] for pid in sorted(hosts)]


def _records_in_files() -> Iterator[tuple[int, bytes]]:
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            for descriptor in (process / "fd").iterdir():
                with contextlib.suppress(FileNotFoundError):
                    if os.readlink(descriptor) == _LINK:
                        with descriptor.open("rb") as file:
                            yield int(process.name), file.read(_RECORD.size)


def _records_in_segments() -> Iterator[tuple[int, bytes]]:
    listing = Path("/proc/sysvipc/shm")
    system = ctypes.CDLL(None)
    system.shmat.restype = ctypes.c_ssize_t
    size = len(_SEGMENT_START) + _RECORD.size
    for line in listing.read_text().splitlines()[1:] if listing.exists() else []:
        _, segment, mode, length, maker = line.split()[:5]
        if mode != _REMOVED_AND_FOR_GROUP or int(length) < size:
            continue
        if (address := system.shmat(int(segment), None, _READ_ONLY)) != -1:
            contents = ctypes.string_at(address, size)
            system.shmdt(ctypes.c_void_p(address))
            if contents.startswith(_SEGMENT_START):
                yield int(maker), contents[len(_SEGMENT_START) :]


def _host_of(pid: int, record: bytes) -> Host | None:
    if len(record) < _RECORD.size:
        return None
    writer, keys, values, layers, *figures = _RECORD.unpack(record)
    process = Path("/proc", str(pid))
    # A child of fork() has its parent's record too. In a container, a process has several numbers.
    numbers = re.findall(rb"^(?:NSpid|Pid):.*\b(\d+)$", (process / "status").read_bytes(), re.M)
    if writer != int(numbers[-1]):
        return None
    program = os.fsdecode((process / "comm").read_bytes()).removesuffix("\n")
    names = dict(enumerate(FORMATS)) if layers else {}
    return Host(pid, program, names.get(keys), names.get(values), layers, *figures)
