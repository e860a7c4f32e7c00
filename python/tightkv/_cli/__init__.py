"""The `tightkv` command.

Each subcommand is a module with `add_arguments(parser)` and `run(arguments)`, whose docstring is
its help. They import heavy packages inside `run`, so that `--help` is quick and needs none.
"""

import argparse
import os
import sys
from collections.abc import Sequence

from tightkv import __version__
from tightkv._cli import ask, bench, evaluate, inspect, install, run, size, status, store, uninstall
from tightkv._cli._terminal import note

COMMANDS = {
    "ask": ask,
    "bench": bench,
    "eval": evaluate,
    "inspect": inspect,
    "install": install,
    "run": run,
    "size": size,
    "status": status,
    "store": store,
    "uninstall": uninstall,
}

# The extra that installs each optional package.
_EXTRAS = dict.fromkeys(["rich", "torch", "transformers"], "transformers")
_EXTRAS |= {"llama_cpp": "llama-cpp", "gguf": "llama-cpp"}
_EXTRAS |= dict.fromkeys(["docx2python", "inscriptis", "pypdfium2"], "documents")
_EXTRAS |= {"redis": "redis"}

_INTERRUPTED = 130


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command and returns its exit status. Bad input gets one line, not a traceback."""
    arguments = _parse(sys.argv[1:] if argv is None else argv)
    try:
        COMMANDS[arguments.command].run(arguments)
    except ModuleNotFoundError as error:
        package = (error.name or "").partition(".")[0]
        if package not in _EXTRAS:
            raise
        remedy = f"pip install 'tightkv[{_EXTRAS[package]}]'"
        return _fail(arguments.command, f"{package} is not installed; run: {remedy}")
    except BrokenPipeError:
        # The reader has left, as `head` does. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (ValueError, OSError, MemoryError) as error:
        return _fail(arguments.command, str(error) or "out of memory")
    except KeyboardInterrupt:
        return _INTERRUPTED
    return 0


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="tightkv", description="A paged, quantized KV cache.")
    parser.add_argument("--version", action="version", version=f"tightkv {__version__}")
    subparsers = parser.add_subparsers(dest="command", required=True)
    for name, command in COMMANDS.items():
        command.add_arguments(
            subparsers.add_parser(name, help=command.__doc__, description=command.__doc__)
        )
    if not argv or argv[0] not in COMMANDS:
        return parser.parse_args(argv)  # Prints help or an error.
    command_parser, namespace = subparsers.choices[argv[0]], argparse.Namespace(command=argv[0])
    if argv[0] == "run":  # Options after its program's name are that program's.
        return command_parser.parse_args(argv[1:], namespace)
    # Only a command's own parser can take positional arguments on both sides of its options.
    return command_parser.parse_intermixed_args(argv[1:], namespace)


def _fail(command: str, message: str) -> int:
    note(f"tightkv {command}: {message}")
    return 1
