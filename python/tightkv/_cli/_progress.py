"""The commands' progress bar."""

from rich.console import Console
from rich.progress import Progress, TimeElapsedColumn


def progress_bar() -> Progress:
    """On standard error, and only on a terminal, so that output can be piped."""
    console = Console(stderr=True)
    return Progress(
        *Progress.get_default_columns(),
        TimeElapsedColumn(),
        console=console,
        transient=True,
        disable=not console.is_terminal,
    )
