"""Show what the llama.cpp plugin holds in each of your running programs."""

import argparse
import dataclasses
import json

from tightkv._cli._terminal import inert
from tightkv._hosts import Host, running_hosts

_HEADINGS = ("PID", "Program", "Format", "Layers", "Tokens", "MB", "MB in float16", "Reused")
_TEXT_COLUMNS = (1, 2)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print a list of objects")


def run(arguments: argparse.Namespace) -> None:
    hosts = running_hosts()
    if arguments.json:
        print(json.dumps([dataclasses.asdict(host) for host in hosts], indent=2))
    elif hosts:
        _print_table([_HEADINGS, *map(_row, hosts)])
    else:
        print("None of your programs has the plugin. Start one with: tightkv run -- llama-server")


def _row(host: Host) -> tuple[str, ...]:
    formats = dict.fromkeys(filter(None, [host.format, host.value_format]))
    return (
        str(host.pid),
        inert(" ".join(host.program.split())),
        "/".join(formats) or "none",
        str(host.layers),
        f"{host.tokens:,}",
        f"{host.bytes / 1e6:,.1f}",
        f"{host.float16_bytes / 1e6:,.1f}",
        f"{host.reused_tokens:,}",
    )


def _print_table(rows: list[tuple[str, ...]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = (
            cell.ljust(widths[i]) if i in _TEXT_COLUMNS else cell.rjust(widths[i])
            for i, cell in enumerate(row)
        )
        print("  ".join(cells))
