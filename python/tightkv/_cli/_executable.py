"""Tells from a program's file whether it can load the llama.cpp plugin."""

import mmap
import os
import stat
from pathlib import Path

from elftools.common.exceptions import ELFError
from elftools.elf.elffile import ELFFile

# A message of ggml's allocator. It is in every build of ggml, stripped or not, and in no caller.
_GGML_MESSAGE = b"not enough space in the context's memory pool"

_SHARED_BUILD = "use a llama.cpp built with -DBUILD_SHARED_LIBS=ON"


def obstacle(program: Path, plugin: Path) -> str | None:
    """Why it cannot, and the remedy. None if it can, or if it is a script or cannot be read."""
    try:
        if privilege := _privilege(program):
            return f"it {privilege}, so the loader ignores LD_PRELOAD; run a plain copy of it"
        with program.open("rb") as file, plugin.open("rb") as plugin_file:
            theirs, ours = _architecture(elf := ELFFile(file)), _architecture(ELFFile(plugin_file))
            if theirs != ours:
                return f"it is for {theirs}; use a build for {ours}, as the plugin is"
            if not any(elf.iter_segments("PT_INTERP")):
                return f"it is statically linked; {_SHARED_BUILD}"
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as contents:
                if contents.find(_GGML_MESSAGE) >= 0:
                    return f"ggml is statically linked into it; {_SHARED_BUILD}"
    except (ELFError, OSError):
        pass
    return None


def _architecture(elf: ELFFile) -> str:
    return f"{elf.elfclass}-bit {elf.get_machine_arch()}"


def _privilege(program: Path) -> str | None:
    """What would make it run with rights that its caller lacks."""
    status = program.stat()
    if status.st_mode & stat.S_ISUID and status.st_uid != os.getuid():
        return "is set-uid"
    if status.st_mode & stat.S_ISGID and status.st_gid != os.getgid():
        return "is set-gid"
    if os.getuid() != 0 and "security.capability" in os.listxattr(program):
        return "has file capabilities"
    return None
