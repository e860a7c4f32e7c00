"""Tells from a program's file whether it can load the llama.cpp plugin."""

import os
import stat
import sys
from pathlib import Path

from tightkv._binaries import contains

# A message of ggml's allocator. It is in every build of ggml, stripped or not, and in no caller.
_GGML_MESSAGE = b"not enough space in the context's memory pool"
# The name of a tensor type that only ik_llama.cpp and its descendants have.
_IK_TYPE = b"iq4_ks\0"
# See integrations/llama_cpp/plugin/install.cpp.
_PLUGIN_MESSAGE = b"use a release that tightkv's manual lists"


def has_static_ggml(program: Path) -> bool:
    """Whether llama.cpp's ggml is linked into the file, for whichever system."""
    return _contains(program, _GGML_MESSAGE)


def has_static_plugin(program: Path) -> bool:
    """Whether it was built with cmake/llama-cpp.cmake."""
    return has_static_ggml(program) and _contains(program, _PLUGIN_MESSAGE)


def obstacle(program: Path, plugin: Path) -> str | None:
    """Why it cannot, and the remedy. None if it or its children can, or it cannot be read."""
    if has_static_ggml(program):
        return f"ggml is statically linked into it; {_remedy_for_static(program)}"
    try:
        return _obstacle_to_preloading(program, plugin)
    except OSError:
        return None


def _contains(program: Path, text: bytes) -> bool:
    try:
        return contains(program, text)
    except OSError:  # It may be only executable.
        return False


def _remedy_for_static(program: Path) -> str:
    if program.stem == "ollama":
        return "upgrade to Ollama 0.30 or later"
    if _contains(program, _IK_TYPE):
        return "use upstream's llama.cpp, since ik_llama.cpp's ggml has no place for a plugin"
    return (
        "use a llama.cpp built with -DBUILD_SHARED_LIBS=ON, or link the plugin in with "
        "-DCMAKE_PROJECT_llama.cpp_INCLUDE=TIGHTKV_SOURCE/cmake/llama-cpp.cmake"
    )


if sys.platform == "linux":
    from elftools.common.exceptions import ELFError
    from elftools.elf.elffile import ELFFile

    def _obstacle_to_preloading(program: Path, plugin: Path) -> str | None:
        if privilege := _privilege(program):
            return f"it {privilege}, so the loader ignores LD_PRELOAD; run a plain copy of it"
        with program.open("rb") as file, plugin.open("rb") as plugin_file:
            try:
                elf = ELFFile(file)
                # With neither a loader nor ggml it is a launcher, which passes the variables on.
                if not any(elf.iter_segments("PT_INTERP")):
                    return None
                theirs, ours = _architecture(elf), _architecture(ELFFile(plugin_file))
            except ELFError:
                return None
        if theirs != ours:
            return f"it is for {theirs}; use a build for {ours}, as the plugin is"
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

else:

    def _obstacle_to_preloading(program: Path, plugin: Path) -> str | None:
        return None
