"""What `tightkv ask` replies to questions that its document answers, and to others.

It measures the figures of docs/quality.md. Its arguments go to the command.
"""

import io
import re
import sys
import tempfile
from contextlib import redirect_stdout
from pathlib import Path

from questions import QUESTIONS, UNANSWERED, read_documents

from tightkv._cli import main as tightkv

DECLINES = re.compile(r"(do|does|is) not (have|say|mention|specif|contain|provide)|don't have")


class Replies(io.StringIO):
    """Reads out the questions as standard input, and cuts the output where each is taken."""

    def __init__(self, questions: list[str]) -> None:
        super().__init__("\n".join(questions))
        self.output, self._starts = io.StringIO(), list[int]()

    def __next__(self) -> str:  # type: ignore[override]
        self._starts.append(self.output.tell())
        return super().__next__()

    def texts(self) -> list[str]:
        text = self.output.getvalue()
        return [text[a:b].lower() for a, b in zip(self._starts, self._starts[1:], strict=False)]


def main() -> None:
    right = declined = 0
    for task, document in read_documents().items():
        sys.stdin = replies = Replies([each[0] for each in QUESTIONS[task]] + UNANSWERED[task])
        with tempfile.TemporaryDirectory() as folder, redirect_stdout(replies.output):
            (path := Path(folder, "document.txt")).write_text(document, encoding="utf-8")
            tightkv(["ask", str(path), "--no-store", "--max-new-tokens", "40", *sys.argv[1:]])
        texts = replies.texts()
        for (_, *answers), reply in zip(QUESTIONS[task], texts, strict=False):
            right += any(answer.lower() in reply for answer in answers)
        declined += sum(bool(DECLINES.search(reply)) for reply in texts[len(QUESTIONS[task]) :])
    print(f"Right: {right} of 40. Declined: {declined} of the 20 that have no answer.")


if __name__ == "__main__":
    main()
