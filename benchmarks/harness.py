"""Timing, memory and tables, shared by the benchmarks."""

import ctypes
import json
import multiprocessing
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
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
    if torch.cuda.is_available():
        torch.cuda.synchronize()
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


def in_new_process(function: Callable, *arguments: object) -> Any:
    """Keeps one side's allocator settings and peak memory from affecting the other's."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def time_mmdet(python: str | None, jobs: dict[str, tuple[str, dict]]) -> dict[str, list[float]]:
    """label -> (function in mmdet_peer.py, its arguments) gives label -> [ms, peak MiB]."""
    if not python:
        print("\nWithout --mmdet-python, MMDetection's columns are nan.")
        return dict.fromkeys(jobs, [float("nan")] * 2)
    with tempfile.TemporaryDirectory() as folder:
        torch.save(jobs, Path(folder) / "jobs.pth")
        command = [
            python,
            "-W",
            "ignore",
            "-m",
            "benchmarks.mmdet_peer",
            folder,
            str(torch.get_num_threads()),
        ]
        subprocess.run(command, check=True)
        return json.loads((Path(folder) / "results.json").read_text())


def speed_up(peer_ms: float, our_ms: float, target: float | None = None) -> str:
    ratio = peer_ms / our_ms
    return marked(f"{ratio:.2f}x", f"{target:.2g}x", ratio < target) if target else f"{ratio:.2f}x"


def marked(text: str, target: str, is_missed: bool) -> str:
    return f"{text} (misses {target})" if is_missed else text


def show(
    title: str, headers: Sequence[str], rows: Sequence[Sequence[object]], digits: str = ".2f"
) -> None:
    print(f"\n{title}\n\n{tabulate(rows, headers, tablefmt='github', floatfmt=digits)}", flush=True)
