"""Batches. Training ones follow from the seed and the step alone, so a resumed run repeats them."""

import random
import signal
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import count, islice
from typing import Any

import numpy as np
from detectron2.data import DatasetFromList
from detectron2.utils import comm
from torch.utils.data import DataLoader

from ..errors import UserError


def derive_seed(*parts: int) -> int:
    return int(np.random.SeedSequence(parts).generate_state(1)[0])


class _SeededMapping:
    """Maps (index, seed) to a model's input, whichever process does the work."""

    def __init__(self, records: list[dict], mapper: Callable[[dict], dict]) -> None:
        self.records = DatasetFromList(records, copy=False)
        self.mapper = mapper

    def __getitem__(self, key: tuple[int, int]) -> dict | UserError:
        index, seed = key
        np.random.seed(seed)
        random.seed(seed)
        try:
            return self.mapper(self.records[index])
        except UserError as error:
            return error  # raised in a worker, it would come back wrapped in a traceback


def _shuffled_forever(size: int, seed: int) -> Iterator[int]:
    for epoch in count():
        yield from np.random.default_rng([seed, epoch]).permutation(size).tolist()


def _grouped(indices: Iterable[int], groups: list[bool], batch_size: int) -> Iterator[list[int]]:
    waiting: dict[bool, list[int]] = {}
    for index in indices:
        waiting.setdefault(groups[index], []).append(index)
        if len(waiting[groups[index]]) == batch_size:
            yield waiting.pop(groups[index])


def _leave_interrupts_to_the_trainer(_: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)


def training_batches(
    records: list[dict],
    mapper: Callable[[dict], dict],
    *,
    total_batch_size: int,
    seed: int,
    start_iter: int = 0,
    sampler: Iterable[int] | None = None,
    aspect_ratio_grouping: bool = True,
    num_workers: int = 0,
) -> Iterator[list[dict]]:
    """This process's batches from step `start_iter` on.

    Args:
        sampler: an endless stream of this process's indices, as Detectron2's samplers give.
    """
    rank, processes = comm.get_rank(), comm.get_world_size()
    if total_batch_size < 1 or total_batch_size % processes:
        raise UserError(
            f"dataloader.train.total_batch_size must be a positive multiple of {processes}"
        )
    if sampler is None:
        sampler = islice(_shuffled_forever(len(records), seed), rank, None, processes)
    wide = [aspect_ratio_grouping and x["width"] > x["height"] for x in records]
    steps = islice(
        enumerate(_grouped(sampler, wide, total_batch_size // processes)), start_iter, None
    )
    keys = (
        [(index, derive_seed(seed, step, rank, slot)) for slot, index in enumerate(batch)]
        for step, batch in steps
    )
    loader: Iterable[list] = DataLoader(
        _SeededMapping(records, mapper),  # type: ignore[arg-type]
        batch_sampler=keys,
        num_workers=num_workers,
        collate_fn=list,
        worker_init_fn=_leave_interrupts_to_the_trainer,
    )
    return map(_raising_errors, loader)


def _raising_errors(batch: list) -> list[dict]:
    for item in batch:
        if isinstance(item, UserError):
            raise item
    return batch


def prefetched(function: Callable[[Any], Any], items: Iterable, ahead: int = 8) -> Iterator[Any]:
    """`map(function, items)`, computed a few items ahead on threads. Decoding releases the GIL."""
    with ThreadPoolExecutor(2) as pool:
        pending: deque[Future] = deque()
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > ahead:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
