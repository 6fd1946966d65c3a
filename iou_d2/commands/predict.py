"""Detects objects in image and video files."""

import logging
import os
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import cv2
import numpy as np
from detectron2.structures import Instances
from tqdm import tqdm

from ..data.images import (
    decoded_bytes,
    encode_image,
    find_files,
    holds_an_image,
    is_image,
    read_image,
)
from ..data.loaders import attempt, prefetched
from ..drawing import labelled
from ..errors import UserError, listing
from ..evaluation.evaluator import identified, to_results
from ..inference.predictor import Predictor
from ..outputs import Outputs

logger = logging.getLogger(__name__)

VIDEO_SUFFIXES = {".avi", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".webm", ".wmv"}


def is_video(path: Path) -> bool:
    return path.suffix.lower() in VIDEO_SUFFIXES


def find_inputs(sources: list[Path]) -> list[Path]:
    files = find_files(sources)
    given = set(sources)
    wanted = [x for x in files if x in given or is_image(x) or is_video(x) or holds_an_image(x)]
    if others := sorted(set(files) - set(wanted)):
        logger.info(
            f"Left out {len(others)} files that are no images or videos:{listing(others, 5)}"
        )
    if not wanted:
        raise UserError(f"there are no images or videos in {', '.join(map(str, sources))}")
    return [Path(os.path.normpath(x.absolute())) for x in wanted]


class Prediction:
    """Writes COCO results, and images.json, which gives their image and category ids meaning.

    Args:
        picture_thresh: also draws the detections that score at least this.
        yolo: also writes YOLO text, with each score in a sixth column.
    """

    def __init__(
        self,
        predictor: Predictor,
        paths: Sequence[Path],
        output: Path,
        picture_thresh: float | None,
        yolo: bool,
    ) -> None:
        self.predictor, self.paths, self.picture_thresh, self.yolo = (
            predictor,
            paths,
            picture_thresh,
            yolo,
        )
        self.root = Path(os.path.commonpath([path.parent for path in paths]))
        self.stems = Counter(x.with_suffix("") for x in paths)
        self.folder, self.outputs = output, Outputs(output, "predict", paths)
        self.index, self.results_file = (
            output / "images.json",
            output / "coco_instances_results.json",
        )
        self.images: list[dict] = []
        self.results: list[dict] = []
        self.outputs.claim(self.index, self.results_file)
        if picture_thresh is not None:
            self.outputs.claim(*map(self._picture_of, paths))
        if yolo:
            self.outputs.claim(
                output / "labels/classes.txt", *(self._beside(x, "labels", ".txt") for x in paths)
            )

    def _beside(self, path: Path, folder: str, ending: str) -> Path:
        """a.jpg gives a + `ending`, or a_jpg + `ending` if there is also an a.png."""
        shared = self.stems[path.with_suffix("")] > 1
        stem = path.name.replace(".", "_") if shared else path.stem
        return self.folder / folder / path.parent.relative_to(self.root) / f"{stem}{ending}"

    def _picture_of(self, path: Path) -> Path:
        return self._beside(path, "pictures", ".mp4" if is_video(path) else ".jpg")

    def run(self) -> list[UserError]:
        """Returns an error for each file that could not be done. The others are."""
        stills = [x for x in self.paths if not is_video(x)]
        loaded = prefetched(partial(attempt, self._load), stills, decoded_bytes)
        outcomes = []
        for path in tqdm(stills, "Predicting", leave=False, mininterval=1):
            outcomes.append(attempt(partial(self._still, path), next(loaded)))
        outcomes += [attempt(self._video, x) for x in self.paths if is_video(x)]
        categories = self.predictor.categories
        self.outputs.write_json(
            self.index,
            {"info": {}, "images": self.images, "categories": categories, "annotations": []},
        )
        self.outputs.write_json(self.results_file, self.results)
        if self.yolo:
            names = "".join(" ".join(x.splitlines()) + "\n" for x in self.predictor.class_names)
            self.outputs.write(self.folder / "labels/classes.txt", names.encode())
        logger.info(
            f"{len(self.results)} detections in {len(self.images)} images: {self.results_file}"
        )
        return list(filter(None, outcomes))

    def _load(self, path: Path) -> tuple[np.ndarray, dict]:
        image = read_image(path, self.predictor.white_levels)
        return image, self.predictor.prepare(image, str(path))

    def _still(self, path: Path, loaded: tuple[np.ndarray, dict] | UserError) -> None:
        if isinstance(loaded, UserError):
            raise loaded
        picture = self._detect(path, *loaded)
        if picture is not None:
            self.outputs.write(self._picture_of(path), encode_image(picture), keep_earlier=False)

    def _video(self, path: Path) -> None:
        video, writer, done = cv2.VideoCapture(str(path)), None, 0
        expected, rate = video.get(cv2.CAP_PROP_FRAME_COUNT), video.get(cv2.CAP_PROP_FPS) or 25
        with tempfile.TemporaryDirectory() as scratch:
            drawn = Path(scratch, "drawn.mp4")
            frames = prefetched(lambda x: (x, self.predictor.prepare(x)), _frames(video), np.size)
            for done, (frame, inputs) in enumerate(
                tqdm(frames, path.name, expected, leave=False), 1
            ):
                if (picture := self._detect(path, frame, inputs, done - 1)) is not None:
                    codec = cv2.VideoWriter.fourcc(*"mp4v")
                    writer = writer or cv2.VideoWriter(str(drawn), codec, rate, frame.shape[1::-1])
                    writer.write(picture)
            if writer:
                writer.release()
                self.outputs.write(self._picture_of(path), drawn.read_bytes(), keep_earlier=False)
        # Containers state their length only roughly.
        if not done or done < 0.9 * expected - 2:
            raise UserError(f"cannot read {path} past frame {done}: not a video, or a damaged one")

    def _detect(
        self, path: Path, image: np.ndarray, inputs: dict, frame: int | None = None
    ) -> np.ndarray | None:
        """Keeps the results, and gives the picture if one is wanted."""
        try:
            instances = self.predictor.run([inputs])[0]["instances"].to("cpu")
        except (RuntimeError, MemoryError) as error:  # such as masks too large for the memory
            raise UserError(f"cannot predict {path}: {error}") from error
        name, image_id = path.relative_to(self.root).as_posix(), len(self.images) + 1
        place = {} if frame is None else {"frame": frame}
        self.images.append(
            {"id": image_id, "file_name": name, "height": image.shape[0], "width": image.shape[1]}
            | place
        )
        self.results += [
            identified(x, image_id, name, self.predictor.categories) | place
            for x in to_results(instances)
        ]
        if self.yolo:
            ending = ".txt" if frame is None else f"_{frame:06d}.txt"
            self.outputs.write(
                self._beside(path, "labels", ending), _yolo_text(instances), keep_earlier=False
            )
        if self.picture_thresh is None:
            return None
        return _picture(
            image, instances[instances.scores >= self.picture_thresh], self.predictor.class_names
        )


def _frames(video: cv2.VideoCapture) -> Iterator[np.ndarray]:
    while (frame := video.read()[1]) is not None:
        yield frame


def _yolo_text(instances: Instances) -> bytes:
    corners = instances.pred_boxes.tensor.numpy().reshape(-1, 2, 2) / instances.image_size[::-1]
    rows = np.column_stack([corners.mean(1), corners[:, 1] - corners[:, 0], instances.scores])
    lines = zip(instances.pred_classes.tolist(), rows, strict=True)
    return "".join(f"{k} {' '.join(f'{x:.6f}' for x in row)}\n" for k, row in lines).encode()


def _picture(image: np.ndarray, instances: Instances, names: Sequence[str]) -> np.ndarray:
    classes = instances.pred_classes.tolist()
    notes = [[f"{score:.2f}", names[k]] for k, score in zip(classes, instances.scores, strict=True)]
    for words, iou in zip(notes, instances.get_fields().get("pred_ious", ()), strict=False):
        words.append(f"IoU {iou:.2f}")
    return labelled(image, instances.pred_boxes.tensor.numpy(), classes, notes, names)
