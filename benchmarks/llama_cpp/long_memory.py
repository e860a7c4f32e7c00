"""The memory that a long context adds to llama.cpp, with a working set and a store.

The context is one page of made-up tokens at every position, so only its size means anything.
"""

import argparse
import tempfile
from dataclasses import replace
from pathlib import Path

from tightkv._measure.llama.caches import tight
from tightkv._measure.llama.process import default_threads, started
from tightkv._measure.llama.session import BATCH, Session


def bytes_added(session: Session, tokens: int, state: Path) -> int:
    session.open(BATCH)
    session.read_noise(BATCH // 2)
    before = session.resident_bytes()
    session.open(tokens + BATCH)
    session.read_noise(1)  # The plugin learns the model from its first batch.
    session.load_state(state)
    session.read_noise(32)
    session.generate(40)
    return session.resident_bytes() - before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--tokens", type=int, default=131072)
    parser.add_argument("--folder", default=".", help="on a disk")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        state = Path(folder, "state")
        with started(arguments.model, [tight("int4")], default_threads()) as (writer,):
            writer.call(Session.write_tiled_state, arguments.tokens, state)
        dense = state.stat().st_size
        for kind in tight("int4"), replace(tight("int4", Path(folder, "store")), working_set=0.1):
            with started(arguments.model, [kind], default_threads()) as (process,):
                size = process.call(bytes_added, arguments.tokens, state)
            share = f"1/{dense / size:.1f} of float16's {dense / 1e6:,.0f}"
            print(f"Reading {kind.working_set:g}: {size / 1e6:,.0f} MB, {share}", flush=True)


if __name__ == "__main__":
    main()
