"""Times `reshape_and_cache_flash` and `paged_attention` against PyTorch."""

import torch

from contestants import baselines
from report import times_table
from tightkv import ops
from tightkv._measure.output import plain_console
from tightkv._measure.timing import Contestant, race
from workload import LARGE_STEP, Workload, copies_to_pass_the_cpu_cache

PAGE = 16
ROUNDS = 9
SCALE = torch.tensor(0.05)


def new_pools(slots: int, fp8: bool, head_major: bool = False) -> list[torch.Tensor]:
    """Copies of [2, pages, 16, 8, 128]: keys and values."""
    dtype = torch.uint8 if fp8 else torch.bfloat16
    shape = (2, slots // PAGE, *((8, PAGE) if head_major else (PAGE, 8)), 128)
    copies = copies_to_pass_the_cpu_cache(2 * slots * 8 * 128 * dtype.itemsize)
    pools = [torch.zeros(shape, dtype=dtype) for _ in range(copies)]
    return [pool.transpose(2, 3) if head_major else pool for pool in pools]


def time_write(kv_cache_dtype: str) -> None:
    fp8 = kv_cache_dtype != "auto"
    tokens = torch.randn(2, 4096, 8, 128).bfloat16()
    slots = torch.randperm(16_384)[:4096]
    ours, theirs = new_pools(16_384, fp8), new_pools(16_384, fp8)

    def write(copy: int) -> None:
        (key, value), (keys, values) = tokens, ours[copy]
        ops.reshape_and_cache_flash(key, value, keys, values, slots, kv_cache_dtype, SCALE, SCALE)

    def stored(rows: torch.Tensor) -> torch.Tensor:
        if not fp8:
            return rows
        return rows.float().div_(SCALE).clamp_(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8)

    def assign(copy: int) -> None:
        for pool, rows in zip(theirs[copy], tokens, strict=True):
            pool.flatten(0, 1)[slots] = stored(rows)

    def index_copy(copy: int) -> None:
        for pool, rows in zip(theirs[copy], tokens, strict=True):
            pool.flatten(0, 1).index_copy_(0, slots, stored(rows))

    runs = {"PyTorch pool[slots] =": assign, "index_copy_": index_copy, "tightkv": write}
    contestants = [Contestant(name, run, 0, len(ours)) for name, run in runs.items()]
    results = race("reshape_and_cache_flash", kv_cache_dtype, contestants, ROUNDS)
    if not all(map(torch.equal, ours, theirs)):
        raise RuntimeError("the pools differ")
    plain_console().print(times_table(results))


def paged(work: Workload, kv_cache_dtype: str, head_major: bool) -> Contestant:
    length = work.shape.tokens
    pools = new_pools(length, kv_cache_dtype != "auto", head_major)
    table = torch.randperm(length // PAGE, dtype=torch.int32)
    slots = (table[:, None] * PAGE + torch.arange(PAGE)).flatten()
    storage = (kv_cache_dtype, SCALE, SCALE)
    for keys, values in pools:
        ops.reshape_and_cache_flash(work.k, work.v, keys, values, slots, *storage)
    query = work.q.bfloat16()
    batch = (torch.tensor([0, len(query)]), torch.tensor([length]), table[None])

    def run(copy: int) -> torch.Tensor:
        keys, values = pools[copy]
        out: torch.Tensor = ops.paged_attention(query, keys, values, *batch, *storage)
        return out

    name = "tightkv " + kv_cache_dtype.replace("auto", "bfloat16")
    name += ", head-major" if head_major else ", token-major"
    return Contestant(name, run, pools[0].nbytes, len(pools), work.error(run(0)))


def time_attention() -> None:
    work = Workload(LARGE_STEP)
    ours = [paged(work, dtype, major) for dtype in ("auto", "fp8") for major in (False, True)]
    results = race("paged_attention", "large step", baselines(work) + ours, ROUNDS)
    plain_console().print(times_table(results))


if __name__ == "__main__":
    torch.manual_seed(0)
    time_write("auto")
    time_write("fp8")
    time_attention()
