"""Runs a detector over the inputs, and writes the results before what follows from them."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import batched, groupby
from pathlib import Path
from typing import Any, NamedTuple

from tqdm import tqdm

from ...data.dataset import Category
from ...errors import UserError, listing
from ...evaluation.evaluator import identified, to_results
from ...inference.predictor import Predictor
from ...outputs import Outputs
from .derived import CLASS_LIST, DerivedFiles
from .frames import Findings, Found, Frame, Source, ahead
from .names import OutputNames
from .sources import frames_of

logger = logging.getLogger(__name__)

_GPU_BATCH = 8  # a CPU gains nothing from batches


class _Prepared(NamedTuple):
    shape: tuple[int, ...]
    inputs: dict


def predict(
    predictor: Predictor,
    sources: Sequence[Source],
    output: Path,
    picture_thresh: float | None = None,
    yolo: bool = False,
) -> None:
    """Writes COCO results, and images.json, which gives their image and category ids meaning.

    Raises for the files that could not be read or written, once all the others are done.

    Args:
        picture_thresh: also draws the detections that score at least this.
        yolo: also writes YOLO text.
    """
    outputs = Outputs(output, "predict", [source.path for source in sources])
    names = OutputNames(sources, reserved=[CLASS_LIST.stem] if yolo else [])
    derived = DerivedFiles(outputs, names, predictor.class_names)
    index_file, results_file = output / "images.json", output / "coco_instances_results.json"
    outputs.claim(index_file, results_file)
    first_frames = [(source, None if source.kind == "still" else 0) for source in sources]
    if picture_thresh is not None:
        outputs.claim(*(derived.picture_file(*first) for first in first_frames))
    if yolo:
        outputs.claim(derived.labels / CLASS_LIST)
        outputs.claim(*(derived.label_file(*first) for first in first_frames))

    findings, unread = _detect_all(predictor, sources)
    categories = predictor.categories
    images, results = _as_coco(findings, names, categories)
    index = {"info": {}, "images": images, "categories": categories, "annotations": []}
    outputs.write_json(index_file, index)
    outputs.write_json(results_file, results)
    logger.info(f"{len(results)} detections in {len(images)} images: {results_file}")
    if yolo:
        derived.write_labels(findings)
    if picture_thresh is not None:
        derived.write_pictures(findings, picture_thresh, predictor.white_levels)

    faults = []
    if unread:
        causes = listing(unread, len(unread))
        faults.append(
            f"{len(unread)} of {len(sources)} files were left out, or part of them:{causes}"
        )
    if derived.failures:
        faults.append(f"the results are saved, but not all else:{listing(derived.failures)}")
    if faults:
        raise UserError("\n".join(faults))


def _detect_all(
    predictor: Predictor, sources: Sequence[Source]
) -> tuple[Findings, list[UserError]]:
    """Also gives the first error of each source that has any."""
    findings: Findings = defaultdict(dict)
    failures: dict[Source, UserError] = {}
    prepared = ahead(partial(_prepare, predictor), frames_of(sources, predictor.white_levels))
    total = len(sources) if all(source.kind == "still" for source in sources) else None
    progress = tqdm(prepared, "Predicting", total, leave=False, mininterval=1, unit=" images")
    for frame, outcome in _detect(predictor, progress):
        if isinstance(outcome, UserError):
            failures.setdefault(frame.source, outcome.with_traceback(None))
        else:
            findings[frame.source][frame.number] = outcome
    return findings, list(failures.values())


def _prepare(predictor: Predictor, frame: Frame) -> _Prepared:
    image = frame.read()
    return _Prepared(image.shape[:2], predictor.prepare(image, str(frame.source.path)))


def _detect(
    predictor: Predictor, prepared: Iterable[tuple[Frame, Any]]
) -> Iterator[tuple[Frame, Found | UserError]]:
    """Only neighbours of one size share a pass, as padding would change their results."""
    batch_size = 1 if predictor.model.device.type == "cpu" else _GPU_BATCH
    for shape, alike in groupby(prepared, lambda pair: getattr(pair[1], "shape", None)):
        if shape is None:  # errors
            yield from alike
        else:
            for batch in batched(alike, batch_size):
                yield from _detect_batch(predictor, batch)


def _detect_batch(
    predictor: Predictor, batch: Sequence[tuple[Frame, _Prepared]]
) -> list[tuple[Frame, Found | UserError]]:
    try:
        outputs = predictor.run([prepared.inputs for _, prepared in batch])
    except (RuntimeError, MemoryError) as error:  # such as masks too large for the memory
        cause = str(error)
    else:
        return [
            (frame, Found(prepared.shape[0], prepared.shape[1], to_results(output["instances"])))
            for (frame, prepared), output in zip(batch, outputs, strict=True)
        ]
    if len(batch) > 1:
        return [outcome for pair in batch for outcome in _detect_batch(predictor, [pair])]
    frame = batch[0][0]
    return [(frame, UserError(f"cannot predict {frame.source.path}: {cause}"))]


def _as_coco(
    findings: Findings, names: OutputNames, categories: Sequence[Category]
) -> tuple[list[dict], list[dict]]:
    images: list[dict] = []
    results: list[dict] = []
    for source, frames in findings.items():
        name = names.file_name(source)
        for number, found in frames.items():
            image_id, place = len(images) + 1, {} if number is None else {"frame": number}
            size = {"height": found.height, "width": found.width}
            images.append({"id": image_id, "file_name": name, **size, **place})
            results += [identified(x, image_id, name, categories) | place for x in found.results]
    return images, results
