"""Detects objects in image files."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from detectron2.structures import Instances
from tqdm import tqdm

from ..data.images import read_image, write_image
from ..data.loaders import prefetched
from ..drawing import labelled
from ..errors import UserError
from ..files import write_json
from .evaluation import to_results
from .predictor import Predictor
from .run_folder import RunFolder

logger = logging.getLogger(__name__)


def predict_files(
    predictor: Predictor, paths: Sequence[Path], output: Path, picture_thresh: float | None = None
) -> list[UserError]:
    """Writes COCO results, and images.json, which gives their image and category ids meaning.

    With `picture_thresh`, also draws the detections that score at least that.

    Returns:
        An error for each image that could not be read. The others are done.
    """
    paths = [Path(os.path.normpath(path.absolute())) for path in paths]
    root = Path(os.path.commonpath([path.parent for path in paths]))

    def load(path: Path) -> tuple[np.ndarray, dict] | UserError:
        try:
            image = read_image(path)
        except UserError as error:
            return error
        return image, predictor.prepare(image)

    images: list[dict] = []
    results, failures = [], []
    progress = tqdm(prefetched(load, paths), "Predicting", len(paths), leave=False, mininterval=1)
    for path, loaded in zip(paths, progress, strict=True):
        if isinstance(loaded, UserError):
            failures.append(loaded)
            continue
        image, inputs = loaded
        instances = predictor.run([inputs])[0]["instances"].to("cpu")
        name, image_id = path.relative_to(root).as_posix(), len(images) + 1
        images.append(
            {"id": image_id, "file_name": name, "height": image.shape[0], "width": image.shape[1]}
        )
        for result in to_results(instances):
            category_id = predictor.category_ids[result["category_id"]]
            results.append(
                result | {"image_id": image_id, "file_name": name, "category_id": category_id}
            )
        if picture_thresh is not None:
            shown = instances[instances.scores >= picture_thresh]
            # Appended, so that a.jpg and a.png get a picture each.
            write_image(
                output / "pictures" / f"{name}.jpg", _picture(image, shown, predictor.class_names)
            )

    index = {"info": {}, "images": images, "categories": predictor.categories, "annotations": []}
    write_json(output / "images.json", index)
    write_json(RunFolder(output).results, results)
    logger.info(f"{len(results)} detections in {len(images)} images: {RunFolder(output).results}")
    return failures


def _picture(image: np.ndarray, instances: Instances, names: Sequence[str]) -> np.ndarray:
    classes = instances.pred_classes.tolist()
    labels = [f"{names[k]} {score:.2f}" for k, score in zip(classes, instances.scores, strict=True)]
    if instances.has("pred_ious"):
        labels = [
            f"{text} IoU {x:.2f}" for text, x in zip(labels, instances.pred_ious, strict=True)
        ]
    return labelled(image, instances.pred_boxes.tensor.numpy(), classes, labels)
