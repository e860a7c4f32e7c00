"""Names what a measurement ran on."""

import platform
import re
from pathlib import Path

import tightkv


def describe_machine(threads: int) -> str:
    info = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    cpu = named[1] if named else platform.machine()
    return f"{cpu}, {tightkv.isa()}, {threads} threads"
