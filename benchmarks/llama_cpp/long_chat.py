"""Facts that a chat gets right with a working set. The server is restarted after each round.

A round asks for every fact in a new order, and its questions and replies stay in the history.
"""

import argparse
import random
import tempfile
from pathlib import Path

from server import Server, parser_for, serving

from tightkv._measure.output import markdown, table
from tightkv._measure.quality.facts import Fact, hide_facts, invent_facts


def count_right(server: Server, text: str, facts: list[Fact]) -> int:
    messages = [{"role": "system", "content": text}]
    right = 0
    for fact in facts:
        messages.append({"role": "user", "content": fact.question})
        lead = f'The {fact.topic} is "'
        prompt = server.call("/apply-template", {"messages": messages})["prompt"] + lead
        request = {"prompt": prompt, "n_predict": 8, "temperature": 0, "stop": ['"']}
        reply = server.call("/completion", request)["content"]
        messages.append({"role": "assistant", "content": f'{lead}{reply}".'})
        right += fact.secret in reply
    return right


def rounds_with(share: float, arguments: argparse.Namespace) -> list[int]:
    rng = random.Random(0)
    facts = invent_facts(arguments.facts, rng)
    text = hide_facts(arguments.text.read_text()[: arguments.characters], facts, rng)
    flags = ["--ctx-size", arguments.characters // 3 + 80 * arguments.facts, "--cache-ram", 0]
    counts = []
    with tempfile.TemporaryDirectory() as store:
        for _ in range(arguments.rounds):
            with serving(arguments, flags, Path(store), share) as server:
                counts.append(count_right(server, text, rng.sample(facts, len(facts))))
    return counts


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--characters", type=int, default=25_000, help="of the text")
    parser.add_argument("--facts", type=int, default=60)
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--working-set", type=float, nargs="+", default=[1, 0.1])
    arguments = parser.parse_args()
    rows = [
        [str(each) for each in (share, *rounds_with(share, arguments))]
        for share in arguments.working_set
    ]
    rounds = [f"Round {number + 1}" for number in range(arguments.rounds)]
    print(markdown(table(["Share read", *rounds], rows)))


if __name__ == "__main__":
    main()
