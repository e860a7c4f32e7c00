from collections.abc import Sequence

from tightkv._benchmark.timing import Result


def print_ratios(results: Sequence[Result], peer: str = "PyTorch") -> None:
    """Speeds are relative to the fastest contestant whose name starts with `peer`."""
    baseline = min(result.ms for result in results if result.contestant.startswith(peer))
    print(f"{results[0].suite}: {results[0].case}")
    for result in results:
        low, high = result.quartiles_ms
        error = "" if result.error is None else f"  error {result.error:.2%}"
        print(
            f"  {result.contestant:44} {result.ms:7.3f} ms ({low:.3f}-{high:.3f})"
            f" {baseline / result.ms:6.2f}x{error}"
        )
