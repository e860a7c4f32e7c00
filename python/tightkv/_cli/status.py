"""Show what the llama.cpp plugin holds in each running program of your user or groups."""

import argparse
import dataclasses
import json

from tightkv._cli._terminal import print_table
from tightkv._hosts import Host, running_hosts

_HEADINGS = ("PID", "Program", "Format", "Layers", "Tokens", "MB", "MB in float16", "Reused")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print a list of objects")


def run(arguments: argparse.Namespace) -> None:
    hosts = running_hosts()
    if arguments.json:
        print(json.dumps([dataclasses.asdict(host) for host in hosts], indent=2))
    elif hosts:
        print_table([_HEADINGS, *map(_row, hosts)], text_columns=(1, 2))
    else:
        print("No running program has the plugin. See `tightkv install` and `tightkv run`.")


def _row(host: Host) -> tuple[str, ...]:
    formats = dict.fromkeys(filter(None, [host.format, host.value_format]))
    return (
        str(host.pid),
        host.program,
        "/".join(formats) or "none",
        str(host.layers),
        f"{host.tokens:,}",
        f"{host.bytes / 1e6:,.1f}",
        f"{host.float16_bytes / 1e6:,.1f}",
        f"{host.reused_tokens:,}",
    )
