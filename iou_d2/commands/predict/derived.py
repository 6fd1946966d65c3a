"""What follows from the results: YOLO text, a table and pictures. A failure costs only its file."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import groupby
from pathlib import Path

import cv2
import numpy as np
from tqdm import tqdm

from ...data.formats.yolo import yolo_numbers
from ...data.images import WhiteLevels
from ...drawing import labelled
from ...errors import UserError
from ...masks import Patch
from ...outputs import Outputs
from .frames import Findings, Found, Frame, Source, ahead
from .label_formats import as_label, class_list
from .measurements import Unit, measurements_csv
from .names import OutputNames
from .sources import frames_of

CLASS_LIST = Path("classes.txt")
_LARGEST_JPEG = 65_500  # pixels a side


class DerivedFiles:
    """
    Attributes:
        failures: an error for each input of which a file could not be written.
    """

    def __init__(self, outputs: Outputs, names: OutputNames, class_names: Sequence[str]) -> None:
        self.outputs, self.names, self.class_names = outputs, names, class_names
        self.labels, self.pictures = outputs.folder / "labels", outputs.folder / "pictures"
        self.measurements = outputs.folder / "measurements.csv"
        self.failures: list[UserError] = []

    def label_file(self, source: Source, frame: int | None) -> Path:
        return self.labels / self.names.of(source, ".txt", frame)

    def picture_file(self, source: Source, frame: int | None) -> Path:
        if source.is_timed:
            return self.pictures / self.names.of(source, ".mp4")
        return self.pictures / self.names.of(source, ".jpg", frame)

    def write_labels(self, findings: Findings) -> None:
        with self.noting_failure():
            self._write(self.labels / CLASS_LIST, class_list(self.class_names))
        for source, frames in findings.items():
            with self.noting_failure():
                for number, found in frames.items():
                    self._write(self.label_file(source, number), _yolo_text(found).encode())

    def write_measurements(self, findings: Findings, unit: Unit) -> None:
        with self.noting_failure():
            table = measurements_csv(findings, self.names, self.class_names, unit)
            self.outputs.write(self.measurements, table)

    def write_pictures(self, findings: Findings, white_levels: WhiteLevels | None) -> None:
        """Reads the inputs again, so that no image had to be kept."""
        frames = (x for x in frames_of(findings, white_levels) if x.number in findings[x.source])
        drawn = ahead(partial(self._drawn, findings), frames)
        progress = tqdm(drawn, "Drawing", sum(map(len, findings.values())), False, mininterval=1)
        for source, pictures in groupby(progress, lambda pair: pair[0].source):
            with self.noting_failure():
                if source.is_timed:
                    from .video import write_video

                    with self.outputs.writing(self.picture_file(source, None)) as file:
                        write_video(file, _or_raise(pictures))
                else:
                    for frame, picture in _or_raise(pictures):
                        self._write_jpeg(self.picture_file(source, frame.number), picture)

    def _drawn(self, findings: Findings, frame: Frame) -> np.ndarray:
        found = findings[frame.source][frame.number]
        results = found.results
        boxes = np.reshape([result["bbox"] for result in results], (-1, 4))
        boxes[:, 2:] += boxes[:, :2]
        classes, notes = [result["category_id"] for result in results], []
        for result, label in zip(results, classes, strict=True):
            notes.append([f"{result['score']:.2f}", self.class_names[label]])
            if "pred_iou" in result:
                notes[-1].append(f"IoU {result['pred_iou']:.2f}")
        size = found.height, found.width
        masks = [Patch.of(item["segmentation"], size) for item in results if "segmentation" in item]
        return labelled(frame.read(), boxes, classes, notes, self.class_names, masks)

    def _write_jpeg(self, path: Path, picture: np.ndarray) -> None:
        if max(picture.shape) > _LARGEST_JPEG:
            raise UserError(f"cannot write {path}: JPEG holds at most {_LARGEST_JPEG} px a side")
        self._write(path, cv2.imencode(".jpg", picture)[1].tobytes())

    def _write(self, path: Path, content: bytes) -> None:
        self.outputs.write(path, content, keep_earlier=False)

    @contextmanager
    def noting_failure(self) -> Iterator[None]:
        try:
            yield
        except UserError as error:
            self.failures.append(error)


def _or_raise(pictures: Iterable[tuple]) -> Iterator[tuple[Frame, np.ndarray]]:
    for frame, picture in pictures:
        if isinstance(picture, UserError):
            raise picture
        yield frame, picture


def _yolo_text(found: Found) -> str:
    """The score at the end of a line also tells our readers that these are not labels."""
    size, lines = (found.height, found.width), []
    for result in found.results:
        numbers = yolo_numbers(result["bbox"], as_label(result, found).polygons, size)
        lines.append(f"{result['category_id']} {numbers} {result['score']:.6f}\n")
    return "".join(lines)
