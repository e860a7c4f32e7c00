"""Estimates how near Arm's inner loops come to a Neoverse core's peak, with llvm-mca.

Run `make test-arm` first, which builds the kernels. It takes LLVM 17 or later, whose models of
these cores are their own: `python benchmarks/cpu/arm_loops.py llvm-mca-19`. The model assumes that
every load hits the first-level cache.
"""

import re
import subprocess
import sys
from pathlib import Path

KERNELS = Path(__file__).parents[2] / "build/arm/CMakeFiles/tightkv_core.dir/src/kernels"
ITERATIONS = 200
CORES = {
    "neon_dotprod": ("neoverse-n1", "neoverse-v2"),
    "neon_i8mm": ("neoverse-n2", "neoverse-v1", "neoverse-v2"),
}
PRODUCTS = {"sdot": 16, "smmla": 32, "usmmla": 32}  # In one instruction.
FUNCTIONS = {
    "few rows, int8 keys": r"code_rows<.*Side\)0, 8, 4>",
    "few rows, int4 keys": r"code_rows<.*Side\)0, 4, 4>",
    "many rows, keys": r"panel_product<.*Side\)0, true>.*, [23]>\(",
    "many rows, values": r"panel_product<.*Side\)1, true>.*, [23]>\(",
}


def output_of(*command: str | Path, given: str | None = None) -> str:
    return subprocess.run(command, input=given, capture_output=True, text=True, check=True).stdout


def products_in(loop: list[str]) -> int:
    return sum(PRODUCTS.get(line.split()[0], 0) for line in loop)


def loops_of(function: str) -> list[list[str]]:
    """The instructions that each backward branch spans, less any branches."""
    code = [(int(at, 16), text) for at, text in re.findall(r"^ +(\w+):\t(.*)", function, re.M)]
    loops = []
    for end, text in code:
        if (target := re.match(r"(?:b\.\w+|cbn?z).*\s(\w+) <", text)) is not None:
            start = int(target[1], 16)
            loops.append([line for at, line in code if start <= at < end and "<" not in line])
    return [loop for loop in loops if products_in(loop)]


def cycles(mca: str, core: str, loop: list[str]) -> float:
    options = "-mtriple=aarch64", f"-mcpu={core}", f"-iterations={ITERATIONS}"
    report = output_of(mca, *options, given="\n".join(loop))
    return int(re.findall(r"Total Cycles: +(\d+)", report)[0]) / ITERATIONS


def main(mca: str = "llvm-mca") -> None:
    for isa, cores in CORES.items():
        built = KERNELS / isa / "kernels.cpp.o"
        listing = output_of("aarch64-linux-gnu-objdump", "-dC", "--no-show-raw-insn", built)
        for name, pattern in FUNCTIONS.items():
            functions = [f for f in listing.split("\n\n") if re.search(pattern, f.split("\n")[0])]
            loops = [loop for function in functions for loop in loops_of(function)]
            loop = max(loops, key=lambda loop: (products_in(loop), -len(loop)))
            bare = [line for line in loop if products_in([line])]
            for core in cores:
                taken = cycles(mca, core, loop)
                print(
                    f"{isa:13} {core:12} {name:20} {products_in(loop) / taken:4.0f} products a "
                    f"cycle, {cycles(mca, core, bare) / taken:.0%} of the products' own rate"
                )


if __name__ == "__main__":
    main(*sys.argv[1:])
