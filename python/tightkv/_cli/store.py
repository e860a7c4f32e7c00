"""List, clear or copy the prompts that a store keeps, in a folder or in Redis."""

import argparse
from collections import defaultdict
from datetime import datetime
from pathlib import Path

from platformdirs.unix import Unix

from tightkv._cli._terminal import print_table
from tightkv._stores import Listed, Store, copy
from tightkv._users import acting_as, owner_for_root

_HEADINGS = ("Model and format", "Entries", "MB", "Last used")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s list|clear [LOCATION]\n       %(prog)s copy SOURCE TARGET"
    parser.add_argument("action", choices=("list", "clear", "copy"))
    parser.add_argument(
        "locations",
        nargs="*",
        metavar="LOCATION",
        help="a folder or a Redis URL (default: the documents that `tightkv ask` keeps)",
    )


def documents_folder() -> Path:
    """By the XDG rules on macOS too, where users already have stores."""
    return Unix("tightkv").user_cache_path


def run(arguments: argparse.Namespace) -> None:
    action, locations = arguments.action, arguments.locations
    if action == "copy":
        if len(locations) != 2:
            raise ValueError(f"copy takes a source and a target, not {len(locations)} locations")
        entries, size = copy(Store(locations[0]), Store(locations[1], to_write=True))
        print(f"Copied {_amount(entries, size)}.")
    elif len(locations) > 1:
        raise ValueError(f"{action} takes one location, not {len(locations)}; quote any spaces")
    elif not locations and not documents_folder().exists():
        print("The store is empty.")
    else:
        location = locations[0] if locations else str(documents_folder())
        with acting_as(owner_for_root(Path(location))):
            (_list if action == "list" else _clear)(Store(location))


def _list(store: Store) -> None:
    groups: dict[str, list[Listed]] = defaultdict(list)
    for entry in reversed(store.entries()):
        groups[store.subject_of(entry.key)].append(entry)
    if not groups:
        print("The store is empty.")
        return
    rows = [
        (subject, f"{len(entries):,}", f"{_bytes(entries) / 1e6:,.1f}", _date(entries[0].used))
        for subject, entries in groups.items()
    ]
    print_table([_HEADINGS, *rows], text_columns=(0,))


def _clear(store: Store) -> None:
    before = store.entries()
    store.clear()
    left = store.entries()
    kept = {entry.key for entry in left}
    gone = [entry for entry in before if entry.key not in kept]
    print(f"Removed {_amount(len(gone), _bytes(gone))}.")
    if left:
        print(f"Left {_amount(len(left), _bytes(left))}, pinned or just written.")


def _bytes(entries: list[Listed]) -> int:
    return sum(entry.bytes for entry in entries)


def _amount(entries: int, size: int) -> str:
    return f"{entries:,} {'entry' if entries == 1 else 'entries'} ({size / 1e6:,.1f} MB)"


def _date(timestamp: float | None) -> str:
    return "-" if timestamp is None else f"{datetime.fromtimestamp(timestamp):%Y-%m-%d %H:%M}"
