"""Batches. Training ones follow from the seed and the step alone, so a resumed run repeats them."""

import atexit
import logging
import multiprocessing.util  # whose exit handler must be registered before ours
import os
import random
import signal
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache, partial
from itertools import batched, chain, count, cycle, groupby, islice
from typing import Any, NamedTuple

import numpy as np
import torch
from detectron2.data import DatasetFromList
from detectron2.utils import comm
from torch.utils.data import DataLoader

from ..errors import UserError
from .mosaic import WINDOW, WINDOW_BYTES, Mosaic

logger = logging.getLogger(__name__)

# Images are read ahead up to this many bytes, counting the one in use.
_AHEAD_BYTES, _AHEAD_ITEMS = 2**27, 8
# An image gives a mosaic for each so many of its pixels, so that decoding never outlasts a step.
_PIXELS_A_MOSAIC = 12e6
# In an epoch of mosaics, background images are at most this many for each image with objects.
_MAX_BACKGROUNDS = 1 / 3


def derive_seed(*parts: int) -> int:
    return int(np.random.SeedSequence(parts).generate_state(1)[0])


class _Sample(NamedTuple):
    index: int  # type: ignore[assignment]
    seed: int
    companions: list[int]  # the other images of its mosaic


@dataclass
class _SeededBatches:
    """Makes the same batch from its samples, whichever process does the work."""

    records: Any
    mapper: Callable[[dict], dict]
    collate_fn: Callable[[list[dict]], list[dict]]

    def __getitem__(self, samples: list[_Sample]) -> list[dict | UserError]:
        results = list(map(self._mapped, samples))
        inputs = [result for result in results if not isinstance(result, UserError | None)]
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(samples[0].seed)
            inputs = inputs and self.collate_fn(inputs)
        return [*inputs, *(result for result in results if isinstance(result, UserError))]

    def _mapped(self, sample: _Sample) -> dict | UserError | None:
        record = self.records[sample.index]
        if sample.companions:
            record = record | {"companions": [self.records[k] for k in sample.companions]}
        np.random.seed(sample.seed)
        random.seed(sample.seed)
        return attempt(self.mapper, record)


def attempt(function: Callable[[Any], Any], item: Any) -> Any:
    """Returns a `UserError` rather than raising it, so that one image costs only itself."""
    try:
        return function(item)
    except UserError as error:
        return error


def _pixels(record: dict) -> int:
    return record.get("height", 0) * record.get("width", 0)


def mosaics_from(record: dict) -> int:
    """How many in a row begin with this image."""
    return max(1, int(_pixels(record) / _PIXELS_A_MOSAIC))


def _epochs(
    records: Sequence[dict], seed: int, for_mosaics: bool, mask_repeats: int
) -> Iterator[list[int]]:
    has_masks = [
        any("segmentation" in item for item in record.get("annotations", ())) for record in records
    ]
    indices = np.repeat(np.arange(len(records)), np.where(has_masks, mask_repeats, 1))
    is_background = np.array([not record.get("annotations") for record in records])
    with_objects = len(records) - is_background.sum()
    for epoch in count():
        order = np.random.default_rng([seed, epoch]).permutation(indices)
        if for_mosaics and with_objects:  # other backgrounds get their turn in other epochs
            room = _MAX_BACKGROUNDS * with_objects + 1
            surplus = np.flatnonzero(is_background)
            surplus = np.random.default_rng([seed, epoch, 1]).permutation(surplus)[int(room) :]
            order = order[~np.isin(order, surplus)]
        yield order.tolist()


def _grouped(indices: Iterable[int], groups: list[bool], batch_size: int) -> Iterator[list[int]]:
    waiting: dict[bool, list[int]] = {}
    for index in indices:
        waiting.setdefault(groups[index], []).append(index)
        if len(waiting[groups[index]]) == batch_size:
            yield waiting.pop(groups[index])


def _with_recent(
    batches: Iterable[list[int]], records: Sequence[dict], workers: int
) -> Iterator[tuple[list[int], deque[int]]]:
    """Each batch, and the images that the cache of the worker who gets it should still hold."""
    sizes = [3 * _pixels(record) / mosaics_from(record) for record in records]
    windows: list[deque[int]] = [deque() for _ in range(max(workers, 1))]
    for batch, recent in zip(batches, cycle(windows), strict=False):
        recent.extend(batch)
        held = sum(sizes[index] for index in recent)
        while len(recent) > len(batch) and (len(recent) > WINDOW or held > WINDOW_BYTES):
            held -= sizes[recent.popleft()]
        yield batch, recent


def _sample(index: int, seed: int, recent: Sequence[int], weights: np.ndarray | None) -> _Sample:
    """With `weights`, three of the `recent` images go with this one into a mosaic."""
    if weights is None:
        return _Sample(index, seed, [])
    odds, rng = weights[list(recent)], np.random.default_rng(seed)
    return _Sample(index, seed, rng.choice(recent, 3, p=odds / odds.sum()).tolist())


@cache
def _exit_flag() -> Any:
    """Shared with the workers, and set before Python ends them, which it does by SIGTERM."""
    flag = multiprocessing.RawValue("b", False)
    atexit.register(setattr, flag, "value", True)
    return flag


def _leave_signals_to_the_trainer(is_exiting: Any, _: int) -> None:
    """Ctrl-C, torchrun and Slurm signal every process, and the trainer needs one more batch."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, lambda *_: is_exiting.value and os._exit(0))


@dataclass(kw_only=True)
class TrainLoader:
    """This process's endless batches. It takes `build_detection_train_loader`'s arguments.

    Args:
        sampler: an endless stream of this process's indices, as Detectron2's samplers give.
        collate_fn: finishes each batch, in the worker.
        mask_repeats: how often an epoch has each image that has masks.
        start_iter: the step of the first batch.

    Attributes:
        failures: why images were left out.
    """

    dataset: Sequence[dict]
    mapper: Callable[[dict], dict]
    total_batch_size: int
    seed: int = 0
    sampler: Iterable[int] | None = None
    aspect_ratio_grouping: bool = True
    num_workers: int = 0
    collate_fn: Callable[[list[dict]], list[dict]] = list
    pin_memory: bool = False
    mask_repeats: int = 1
    start_iter: int = 0

    def __post_init__(self) -> None:
        self.failures: set[str] = set()
        if self.total_batch_size < 1 or self.total_batch_size % comm.get_world_size():
            raise UserError(
                f"total_batch_size must be a positive multiple of {comm.get_world_size()}"
            )
        if self.num_workers < 0:
            raise UserError(f"num_workers must be at least 0, not {self.num_workers}")

    def __iter__(self) -> Iterator[list[dict]]:
        rank, processes, seed = comm.get_rank(), comm.get_world_size(), max(self.seed, 0)
        records = [self.dataset[k] for k in range(len(self.dataset))]
        mosaic = getattr(self.mapper, "mosaic", None)
        weights = mosaic.weigh(records) if isinstance(mosaic, Mosaic) else None
        indices = self.sampler
        if indices is None:
            epochs = _epochs(records, seed, weights is not None, self.mask_repeats)
            indices = islice(chain.from_iterable(epochs), rank, None, processes)
        if weights is not None:
            indices = (index for index in indices for _ in range(mosaics_from(records[index])))
        wide = [self.aspect_ratio_grouping and one["width"] > one["height"] for one in records]
        batches = _with_recent(
            _grouped(indices, wide, self.total_batch_size // processes), records, self.num_workers
        )
        keys = (
            [
                _sample(index, derive_seed(seed, step, rank, k), recent, weights)
                for k, index in enumerate(batch)
            ]
            for step, (batch, recent) in islice(enumerate(batches), self.start_iter, None)
        )
        loader: Iterable[list] = DataLoader(
            _SeededBatches(DatasetFromList(records, copy=False), self.mapper, self.collate_fn),  # type: ignore[arg-type]
            sampler=keys,
            batch_size=None,
            pin_memory=self.pin_memory,
            num_workers=self.num_workers,
            collate_fn=list,
            worker_init_fn=partial(_leave_signals_to_the_trainer, _exit_flag()),
            # Python's own way needs a mapper that can be pickled, and a server that SIGTERM ends.
            multiprocessing_context="fork"
            if self.num_workers and sys.platform == "linux"
            else None,
        )
        usable = (list(_usable(batch, self.failures, len(records))) for batch in loader)
        return filter(None, usable)


@dataclass(kw_only=True)
class TestLoader:
    """This process's share of the images, read ahead on threads.

    Args:
        batch_size: so many images in a row share a batch if they have one size, as padding would
            change their results.
    """

    dataset: Sequence[dict]
    mapper: Callable[[dict], dict]
    batch_size: int = 1

    def __post_init__(self) -> None:
        self.failures: set[str] = set()
        share = range(comm.get_rank(), len(self.dataset), comm.get_world_size())
        records = [self.dataset[k] for k in share]
        runs = groupby(records, lambda record: (record.get("height"), record.get("width")))
        self.batches = [batch for _, run in runs for batch in batched(run, self.batch_size)]

    def __len__(self) -> int:
        return len(self.batches)

    def __iter__(self) -> Iterator[list[dict]]:
        inputs = prefetched_records(
            partial(attempt, self.mapper), chain.from_iterable(self.batches)
        )
        for batch in self.batches:
            if usable := list(
                _usable(islice(inputs, len(batch)), self.failures, len(self.dataset))
            ):
                yield usable


def _usable(inputs: Iterable, failures: set[str], total: int) -> Iterator[dict]:
    """Names each image that fails, once. A mapper may also return None, as in Detectron2."""
    for item in inputs:
        if item is None:
            continue
        if not isinstance(item, UserError):
            yield item
        elif str(item) not in failures:
            failures.add(str(item))
            # What half of the images have is a fault of the settings.
            if len(failures) > total / 2:
                raise item
            logger.warning(f"Leaving out an image: {item}")


def prefetched_records(function: Callable[[dict], Any], records: Iterable[dict]) -> Iterator[Any]:
    return prefetched(function, records, lambda record: 3 * _pixels(record))


def prefetched(
    function: Callable[[Any], Any], items: Iterable, size_of: Callable[[Any], int]
) -> Iterator[Any]:
    """`map(function, items)`, computed a little ahead on threads. Decoding releases the GIL."""
    with ThreadPoolExecutor(2) as pool:
        pending: deque[tuple[Future, int]] = deque()
        for item in items:
            size = size_of(item)
            while pending and (
                len(pending) > _AHEAD_ITEMS
                or size + sum(held for _, held in pending) > _AHEAD_BYTES
            ):
                yield pending.popleft()[0].result()
            pending.append((pool.submit(function, item), size))
        while pending:
            yield pending.popleft()[0].result()
