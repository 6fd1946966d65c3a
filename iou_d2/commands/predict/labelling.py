"""Detections as labels: the images that need nobody's look, and the others in the order of need."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from ...data.formats import unreviewed
from ...data.images import WhiteLevels, encode_image
from ...errors import UserError
from ...files import read_bytes, replacing
from ...outputs import Outputs
from .derived import CLASS_LIST
from .frames import Findings, Found, Source
from .label_formats import FORMATS, LabelledImage, as_label
from .measurements import as_csv
from .names import OutputNames
from .sources import frames_of

logger = logging.getLogger(__name__)

_ACCEPTED, _REVIEW, _ORDER = "accepted", "review", "review_order.csv"


class _Image(NamedTuple):
    source: Source
    frame: int | None
    labelled: LabelledImage
    corrections: float  # that a person is expected to make

    @property
    def to_review(self) -> int:
        return sum(label.to_review for label in self.labelled.labels)

    @property
    def is_finished(self) -> bool:
        """An image in which nothing was found is not thereby empty."""
        return bool(self.labelled.labels) and not self.to_review


class Labelling:
    """An image's boxes stay together, since training would take a missing one for background.

    Args:
        least_score: from which a box that is not accepted is put up for review.
    """

    def __init__(
        self, outputs: Outputs, sources: Sequence[Source], form: str, least_score: float
    ) -> None:
        self.outputs, self.format, self.least_score = outputs, FORMATS[form], least_score
        self.names = OutputNames(sources, [CLASS_LIST.stem], flat=True)
        for folder in (outputs.folder / _ACCEPTED, outputs.folder / _REVIEW):
            if folder.exists():
                raise UserError(
                    f"{folder} exists, and may hold corrections. Choose another --output."
                )
        outputs.claim(outputs.folder / _ORDER)

    def write(
        self, findings: Findings, class_names: Sequence[str], levels: WhiteLevels | None
    ) -> None:
        images = [
            self._image(source, frame, found)
            for source, frames in findings.items()
            for frame, found in frames.items()
        ]
        finished = [image for image in images if image.is_finished]
        others = [image for image in images if not image.is_finished]
        others.sort(key=lambda image: -image.corrections)
        targets = self._write_set(_ACCEPTED, finished, class_names)
        targets |= self._write_set(_REVIEW, others, class_names)
        self._write_order(others)
        for frame in frames_of(findings, levels):
            if path := targets.get((frame.source, frame.number)):
                is_still = frame.number is None
                content = (
                    read_bytes(frame.source.path)
                    if is_still
                    else encode_image(frame.read(), ".png")
                )
                _hand_over(path, content)
        total = sum(len(image.labelled.labels) for image in images)
        accepted = total - sum(image.to_review for image in others)
        logger.info(
            f"{accepted} of {total} boxes are accepted. {len(finished)} images have no others, and "
            f"are in {self.outputs.folder / _ACCEPTED}. {len(others)} are in "
            f"{self.outputs.folder / _REVIEW}, and {_ORDER} begins with those of the most work."
        )

    def _image(self, source: Source, frame: int | None, found: Found) -> _Image:
        proposed, corrections = [], 0.0
        for result in found.results:
            if result["accepted"] or result["score"] >= self.least_score:
                proposed.append(result)
                corrections += 0 if result["accepted"] else 1 - result["chance"]
            else:
                corrections += result["chance"]
        proposed.sort(key=lambda result: not result["accepted"])
        name = self.names.of(source, source.path.suffix if frame is None else ".png", frame)
        labels = [as_label(result, found) for result in proposed]
        return _Image(
            source, frame, LabelledImage(name, (found.height, found.width), labels), corrections
        )

    def _write_set(
        self, name: str, images: list[_Image], class_names: Sequence[str]
    ) -> dict[tuple[Source, int | None], Path]:
        """Writes the labels, and returns where each image belongs."""
        if not images:
            return {}
        folder, within = self.outputs.folder / name, self.format.image_folder
        files = self.format.files([image.labelled for image in images], class_names)
        if name == _REVIEW:  # first, so that no label file is ever there without it
            listed = [
                (path, content, [within / image.name for image in own])
                for path, content, own in files
                if own
            ]
            _hand_over(folder / unreviewed.MARKER, unreviewed.marker_for(listed))
        for path, content, _ in files:
            _hand_over(folder / path, content)
        return {
            (image.source, image.frame): folder / within / image.labelled.name for image in images
        }

    def _write_order(self, images: list[_Image]) -> None:
        rows: list[list] = [
            ["file_name", "source", "accepted", "to_review", "expected_corrections"]
        ]
        for image in images:
            name, _, labels = image.labelled
            counts = len(labels) - image.to_review, image.to_review
            source = self.names.file_name(image.source)
            rows.append([name.as_posix(), source, *counts, round(image.corrections, 2)])
        self.outputs.write(self.outputs.folder / _ORDER, as_csv(rows))


def _hand_over(path: Path, content: bytes) -> None:
    """It is the user's data from here on. Readers would pass over a recorded output."""
    with replacing(path) as file:
        file.write(content)
