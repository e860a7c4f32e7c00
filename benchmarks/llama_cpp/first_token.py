"""The wait for the first token of a long prompt with a new question, after llama-server restarts.

It measures the figures of docs/performance.md. Stock reads the prompt once, which takes minutes.
"""

import os
import statistics
import tempfile
from pathlib import Path

from server import parser_for, serving

QUESTION_TOKENS = 16
RESTARTS = 5


def leave_page_cache(folder: Path) -> None:
    os.sync()
    for path in folder.glob("*.*"):
        descriptor = os.open(path, os.O_RDONLY)
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
        os.close(descriptor)


def megabytes_in(folder: Path) -> float:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file()) / 1e6


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--tokens", type=int, default=16_000)
    arguments = parser.parse_args()
    shared = arguments.tokens - QUESTION_TOKENS
    flags = ["--ctx-size", arguments.tokens + 256]
    with tempfile.TemporaryDirectory() as store_folder, tempfile.TemporaryDirectory() as slots:
        store, stock_flags = Path(store_folder), [*flags, "--slot-save-path", slots]
        with serving(arguments, stock_flags) as server:
            text = server.tokens_of(arguments.text, shared + (2 * RESTARTS + 1) * QUESTION_TOKENS)
            starts = range(shared, len(text), QUESTION_TOKENS)
            first, *others = (text[:shared] + text[at : at + QUESTION_TOKENS] for at in starts)
            stock = server.ask(first, id_slot=0)
            server.call("/slots/0?action=save", {"filename": "slot.bin"})
        print(f"Stock reads it in {stock:.1f} s, and saves {megabytes_in(Path(slots)):.0f} MB.")
        with serving(arguments, flags, store) as server:
            miss = server.ask(first)
        share = megabytes_in(store) / megabytes_in(Path(slots))
        print(f"tightkv takes {miss:.1f} s, and stores {megabytes_in(store):.0f} MB ({share:.1%}).")
        for cache, prompts in ("warm", others[:RESTARTS]), ("cold", others[RESTARTS:]):
            waits, again = [], 0
            for prompt in prompts:
                if cache == "cold":
                    leave_page_cache(store)
                with serving(arguments, flags, store) as server:
                    waits.append(server.ask(prompt))
                    again = max(again, shared - server.reused_tokens())
            wait = statistics.median(waits)
            print(
                f"With a {cache} page cache: {wait:.2f} s ({min(waits):.2f} to {max(waits):.2f}), "
                f"{stock / wait:.0f}x sooner, with {again} shared tokens computed again."
            )


if __name__ == "__main__":
    main()
