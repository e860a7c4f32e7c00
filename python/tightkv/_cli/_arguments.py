"""Arguments that several commands share."""

import argparse

from tightkv import _plugin
from tightkv._core import DEFAULT_FORMAT, DEFAULT_RECENT, FORMATS, HOST_VARIABLES


def add_recent(parser: argparse.ArgumentParser, default: int | None = None) -> None:
    def tokens(text: str) -> int:
        try:
            return int(_plugin.check("recent", text, "it"))
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    help = f"newest tokens kept exact (default: {DEFAULT_RECENT})"
    parser.add_argument("--recent", type=tokens, default=default, metavar="N", help=help)


def add_host_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--format", choices=FORMATS, help=f"(default: {DEFAULT_FORMAT})")
    add("--value-format", choices=FORMATS, help="(default: the keys' format)")
    add_recent(parser)
    add("--store", metavar="FOLDER", help="keep prompts there, and never read them again")
    add("--store-size", metavar="SIZE", help="such as 20GB (default: a share of the free disk)")
    add(
        "--working-set",
        metavar="SHARE",
        help="decode from that share of a long context, such as 0.1; with --store, the rest "
        "leaves memory",
    )


def host_options(arguments: argparse.Namespace) -> dict[str, str]:
    """Those that were given."""
    values = {name: getattr(arguments, name, None) for name in HOST_VARIABLES}
    return {name: str(value) for name, value in values.items() if value is not None}


def add_model_arguments(
    parser: argparse.ArgumentParser,
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    dtype: str = "float32",
) -> None:
    parser.add_argument(
        "--model",
        default=model,
        help="a name on the Hugging Face hub, a folder or, for eval, a GGUF file "
        "(default: %(default)s)",
    )
    parser.add_argument(
        "--dtype",
        choices=("auto", "float32", "bfloat16", "float16"),
        default=dtype,
        help="the type of the model's weights; auto is bfloat16 if they were saved so and the CPU "
        "computes in it, or else float32 (default: %(default)s)",
    )


def fraction(text: str) -> float:
    value = float(text)
    if not 0 < value <= 1:
        raise argparse.ArgumentTypeError(f"got {text}, expected a fraction in (0, 1], such as 0.25")
    return value


def count(text: str) -> int:
    return _at_least(0, int(text))


def positive(text: str) -> int:
    return _at_least(1, int(text))


def _at_least(least: int, value: int) -> int:
    if value < least:
        raise argparse.ArgumentTypeError(f"got {value}, expected {least} or more")
    return value
