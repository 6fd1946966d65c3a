"""Timing, memory and tables, shared by the benchmarks."""

import ctypes
import statistics
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from tabulate import tabulate


def time_side_by_side(*calls: Callable[[], object], rounds: int = 5) -> list[float]:
    """Each call's median in ms. The calls take turns, so that drift affects all alike."""
    first = [_seconds(call, 1) for call in calls]  # also the warm-up
    repeats = [max(1, min(20, int(0.05 / seconds))) for seconds in first]
    times = [[_seconds(*pair) for pair in zip(calls, repeats, strict=True)] for _ in range(rounds)]
    return [1000 * statistics.median(column) for column in zip(*times, strict=True)]


def _seconds(call: Callable[[], object], repeats: int) -> float:
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    return (time.perf_counter() - start) / repeats


def peak_memory(call: Callable[[], object]) -> float:
    """How far resident memory rises during the call, in MiB. Linux only."""
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    before = resident("VmRSS")
    call()
    return resident("VmHWM") - before


def resident(field: str) -> float:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) / 1024


def speed_up(peer_ms: float, our_ms: float, target: float | None = None) -> str:
    ratio = peer_ms / our_ms
    return f"{ratio:.2f}x" + (f" (misses {target:g}x)" if target and ratio < target else "")


def show(title: str, headers: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    print(f"\n{title}\n\n{tabulate(rows, headers, tablefmt='github', floatfmt='.2f')}", flush=True)
