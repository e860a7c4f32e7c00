"""Tells from a folder's files whether its llama.cpp would load the plugin."""

import struct
from pathlib import Path

from tightkv._binaries import contains

_CPU_BACKENDS = ("libggml-cpu*.so", "ggml-cpu*.dll", "libggml-cpu*.dylib")
_GGML = ("libggml-base*", "ggml-base.dll")
_LLAMA = ("libllama*", "llama.dll", "llama-server*")
_PROGRAMS = ("llama-server", "llama-server.exe", "llama-cli", "llama-cli.exe", "llama")

_PROCESSORS = {
    "Linux": {62: "x86-64", 183: "Arm"},
    "Windows": {0x8664: "x86-64", 0xAA64: "Arm"},
    "macOS": {0x1000007: "x86-64", 0x100000C: "Arm"},
}


def check(folder: Path, plugin: Path) -> None:
    """Raises ValueError, with the remedy, unless it would."""
    shown = repr(str(folder))
    if not folder.is_dir():
        raise ValueError(f"{shown} is not a folder; name the one that holds llama.cpp's libraries")
    backends = _cpu_backends(folder)
    if not backends:
        raise ValueError(f"{shown} {_instead_of_backends(folder)}")
    # A Linux distribution keeps the back ends in a folder of their own.
    if _matching(folder, _GGML) and not _matching(folder, _LLAMA):
        raise ValueError(
            f"{shown} has ggml but no llama.cpp; name the folder of llama-server, and if this is "
            "Ollama's, upgrade it to 0.30 or later"
        )
    if (theirs := _platform(backends[0])) != (ours := _platform(plugin)):
        raise ValueError(
            f"the llama.cpp in {shown} is for {theirs}, and this tightkv is for {ours}; copy the "
            "two files of the release archive for that system there instead"
        )
    if not any(map(_is_loadable, backends)):
        raise ValueError(
            f"the llama.cpp in {shown} has its back ends linked in, and loads no file from its "
            "folder; start it with `tightkv run`, or build it with -DGGML_BACKEND_DL=ON"
        )


def _matching(folder: Path, patterns: tuple[str, ...]) -> list[Path]:
    return sorted(file for pattern in patterns for file in folder.glob(pattern) if file.is_file())


def _cpu_backends(folder: Path, below: str = "") -> list[Path]:
    found = _matching(folder, tuple(below + pattern for pattern in _CPU_BACKENDS))
    return [file for file in found if "tightkv" not in file.name]


def _instead_of_backends(folder: Path) -> str:
    for below in "*/", "*/*/":
        if found := _cpu_backends(folder, below):
            return f"has none of llama.cpp's libraries; try {str(found[0].parent)!r}"
    if programs := _matching(folder, _PROGRAMS):
        return (
            f"has {programs[0].name} but no libraries. If it is a static build, download one of "
            "llama.cpp's own archives, or link the plugin in; otherwise name its libraries' folder"
        )
    return "has no llama.cpp; name the folder that holds llama-server and ggml's libraries"


def _is_loadable(backend: Path) -> bool:
    """Only a build with GGML_BACKEND_DL gives its back ends this function."""
    return contains(backend, b"ggml_backend_init\0")


def _platform(library: Path) -> str:
    with library.open("rb") as file:
        start = file.read(64).ljust(64, b"\0")
        if start.startswith(b"\x7fELF"):
            system, (number,) = "Linux", struct.unpack_from("<H", start, 18)
        elif start.startswith(b"\xcf\xfa\xed\xfe"):
            system, (number,) = "macOS", struct.unpack_from("<I", start, 4)
        elif start.startswith(b"MZ"):
            file.seek(struct.unpack_from("<I", start, 60)[0] + 4)
            system, number = "Windows", int.from_bytes(file.read(2), "little")
        else:
            return "an unknown system"
    return f"{system} on {_PROCESSORS[system].get(number, f'processor {number}')}"
