"""Reaches the nameless file that holds the pages outside a working set."""

import contextlib
import os
from pathlib import Path


def page_files(folder, pid="self"):
    found = []
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            target = os.readlink(link)
            if target.startswith(f"{folder}/") and target.endswith("(deleted)"):
                found.append(link)
    return found


def cut_short(path):
    os.truncate(path, 0)


def overwrite(path):
    with path.open("r+b") as file:
        for offset in range(1000, path.stat().st_size, 50_000):
            file.seek(offset)
            file.write(b"not a page")


DAMAGE = {"cut short": cut_short, "damaged": overwrite}
