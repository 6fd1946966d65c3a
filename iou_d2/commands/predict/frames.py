"""The images that files hold, and what was found in each."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from ...data.loaders import attempt, prefetched


@dataclass(frozen=True)
class Source:
    """An input file. An animation is a GIF or the like, and pages are a TIFF's."""

    path: Path
    kind: Literal["still", "pages", "animation", "video"]

    @property
    def is_timed(self) -> bool:
        return self.kind in ("animation", "video")


@dataclass(frozen=True)
class Frame:
    """One image of a source, which need not have been decoded yet.

    Args:
        read: gives [H, W, 3] uint8 BGR on any thread, or raises a `UserError`.
        size: roughly the bytes that reading takes.
        number: from 0, or None for a still.
        start, duration: in seconds.
        pixel_aspect: how much wider than high a player shows each pixel.
    """

    source: Source
    read: Callable[[], np.ndarray]
    size: int
    number: int | None = None
    start: float = 0.0
    duration: float = 0.0
    pixel_aspect: Fraction = Fraction(1)


class Found(NamedTuple):
    """`results` are COCO's, with the model's class number as their `category_id`."""

    height: int
    width: int
    results: list[dict]


# By source, and by the number of each frame that could be done.
Findings = dict[Source, dict[int | None, Found]]


def above(findings: Findings, least_score: float) -> Findings:
    def kept(found: Found) -> Found:
        results = [result for result in found.results if result["score"] >= least_score]
        return found._replace(results=results)

    return {
        source: {number: kept(found) for number, found in frames.items()}
        for source, frames in findings.items()
    }


def ahead(work: Callable[[Frame], Any], frames: Iterable[Frame]) -> Iterator[tuple[Frame, Any]]:
    """Each frame with what `work` gives for it, or its `UserError`, done ahead on threads."""
    return prefetched(lambda frame: (frame, attempt(work, frame)), frames, lambda frame: frame.size)
