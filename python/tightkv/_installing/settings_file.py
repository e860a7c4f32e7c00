"""Changes lines of tightkv.conf, which integrations/llama_cpp/plugin/settings.cpp reads."""

import re
from pathlib import Path

from tightkv._core import HOST_VARIABLES

NAME = "tightkv.conf"

_TEMPLATE = Path(__file__).resolve().parent.with_name(NAME)


def with_settings(file: Path, settings: dict[str, str]) -> bytes:
    """The file's text, or the template's. What the user wrote on other lines stays."""
    text = (file if file.exists() else _TEMPLATE).read_bytes()
    if not settings:
        return text
    if b"\0" in text:
        raise ValueError(f"{str(file)!r} is UTF-16, or no text; save it as UTF-8, or remove it")
    lines = text.decode("utf-8-sig", "surrogateescape").replace("\r\n", "\n").rstrip("\n")
    for name, value in settings.items():
        lines = _with_line(re.split("[\r\n]", lines), name, f"{name} = {_quoted(value)}")
    return f"{lines}\n".encode(errors="surrogateescape")


def _with_line(lines: list[str], name: str, new: str) -> str:
    """It takes the place of the setting's own line, or else of the template's example."""
    spellings = rf"(?:--)?(?:{name.replace('_', '[-_]')}|{HOST_VARIABLES[name]})[ \t]*="
    own = [at for at, line in enumerate(lines) if re.match(rf"[ \t]*{spellings}", line)]
    examples = [at for at, line in enumerate(lines) if re.match(f"# {spellings}", line)]
    place = [*own, *examples, len(lines)][0]
    after = [line for at, line in enumerate(lines) if at > place and at not in own]
    return "\n".join([*lines[:place], new, *after])


def _quoted(value: str) -> str:
    if re.fullmatch(r"[\w./-]+", value):
        return value
    if re.search(r'[\r\n]|"[ \t]*#', value):
        raise ValueError(f"{value!r} cannot stand on one line of {NAME}; choose a plainer name")
    return f'"{value}"'
