"""An agent's day on llama-server: a long system prompt, several chats, edits and restarts.

Stock gets a client that makes the best use of saved slots. It saves each chat after each turn, out
of the user's sight. Before a turn it restores the file that shares most with the prompt, unless the
slot holds as much. tightkv gets a client that only asks.
"""

import random
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import matplotlib.pyplot as plt
from server import Server, parser_for, serving

from tightkv._measure.llama.process import default_threads
from tightkv._measure.machine import describe_machine
from tightkv._measure.plots import DPI
from tightkv._stores import shared_start

CHATS, LIVES, TURNS_A_LIFE, ANSWER_TOKENS = 4, 4, 6, 20
MESSAGE_TOKENS = (20, 20, 40, 40, 300)  # The longest is a tool's output.


@dataclass(frozen=True)
class Turn:
    chat: int
    prompt: list[int]
    answer: list[int]


def plan_day(text: list[int], system_tokens: int) -> list[list[Turn]]:
    """The turns between restarts. One in five goes back on its chat's last exchange."""
    rng, words = random.Random(0), iter(text[system_tokens:])
    histories = [[text[:system_tokens]] for _ in range(CHATS)]
    turns = []
    for _ in range(LIVES * TURNS_A_LIFE):
        chat = rng.randrange(CHATS)
        history = histories[chat]
        if len(history) > 1 and rng.random() < 0.2:
            history.pop()
        prompt = history[-1] + [next(words) for _ in range(rng.choice(MESSAGE_TOKENS))]
        turns.append(Turn(chat, prompt, [next(words) for _ in range(ANSWER_TOKENS)]))
        history.append(prompt + turns[-1].answer)
    return [turns[start : start + TURNS_A_LIFE] for start in range(0, len(turns), TURNS_A_LIFE)]


def with_saved_slots(server: Server, turns: list[Turn], saved: dict[int, list[int]]) -> list[float]:
    waits, held = [], list[int]()
    for turn in turns:
        start = time.perf_counter()
        shared = {chat: shared_start(tokens, turn.prompt) for chat, tokens in saved.items()}
        if max(shared.values(), default=0) > shared_start(held, turn.prompt):
            best = max(shared, key=shared.__getitem__)
            server.call("/slots/0?action=restore", {"filename": f"{best}.bin"})
        waits.append(time.perf_counter() - start + server.ask(turn.prompt, turn.answer))
        server.call("/slots/0?action=save", {"filename": f"{turn.chat}.bin"})
        held = saved[turn.chat] = turn.prompt + turn.answer
    return waits


def plot(waits: dict[str, list[float]], title: str, path: Path) -> None:
    figure, axes = plt.subplots(figsize=(8, 3.6), layout="constrained")
    for side, (name, seconds) in enumerate(waits.items()):
        axes.bar(
            [turn + 0.8 + 0.4 * side for turn in range(len(seconds))], seconds, 0.4, label=name
        )
    for life in range(1, LIVES):
        label = "Restart" if life == 1 else None
        axes.axvline(life * TURNS_A_LIFE + 0.5, color="grey", linestyle=":", label=label)
    axes.set(yscale="log", xlabel="Turn", ylabel="Seconds to the first token")
    axes.yaxis.set_major_formatter("{x:g}")
    axes.set_title(title, fontsize="medium")
    axes.legend()
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=DPI)


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--tokens", type=int, default=8000, help="of the system prompt")
    parser.add_argument("--plot", type=Path, default=Path("results/agent-day.png"))
    arguments = parser.parse_args()
    length = arguments.tokens + LIVES * TURNS_A_LIFE * (max(MESSAGE_TOKENS) + ANSWER_TOKENS)
    flags = ["--ctx-size", length, "--parallel", 1, "--cache-ram", 0]
    with serving(arguments, flags) as server:
        day = plan_day(server.tokens_of(arguments.text, length), arguments.tokens)
    stock: list[float] = []
    ours: list[float] = []
    saved: dict[int, list[int]] = {}
    with tempfile.TemporaryDirectory() as slots, tempfile.TemporaryDirectory() as store:
        for turns in day:
            with serving(arguments, [*flags, "--slot-save-path", slots]) as server:
                stock += with_saved_slots(server, turns, saved)
            with serving(arguments, flags, Path(store)) as server:
                ours += [server.ask(turn.prompt, turn.answer) for turn in turns]
        sizes = [
            sum(file.stat().st_size for file in Path(each).glob("*.*")) for each in (slots, store)
        ]
    waits = {"Stock, with saved slots": stock, f"tightkv {arguments.format}, with a store": ours}
    for (name, (first, *later)), size in zip(waits.items(), sizes, strict=True):
        print(
            f"{name}: {first:.1f} s for the first turn, {sum(later):.1f} s for the other "
            f"{len(later)}, and {size / 1e6:.0f} MB on disk."
        )
    plot(waits, f"{arguments.model.name}, on {describe_machine(default_threads())}", arguments.plot)


if __name__ == "__main__":
    main()
