"""Runs a detector over the inputs, and writes the results before what follows from them."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import batched, groupby, starmap
from pathlib import Path
from typing import Any, NamedTuple

from detectron2.structures import Instances
from tqdm import tqdm

from ...calibration import Promise, Rule
from ...data.dataset import Category
from ...devices import TEST_BATCH
from ...errors import UserError, listing
from ...evaluation.evaluator import identified, to_results
from ...inference.predictor import Predictor
from ...outputs import Outputs
from .derived import CLASS_LIST, DerivedFiles
from .frames import Findings, Found, Frame, Source, above, ahead
from .labelling import Labelling
from .measurements import Unit
from .names import OutputNames
from .sources import frames_of

logger = logging.getLogger(__name__)

_LIKELY = 0.5  # a score that is more likely right than wrong


@dataclass(frozen=True, kw_only=True)
class Wanted:
    """What to write beside the results.

    Args:
        shown_thresh: the least score of what is drawn, measured or put up for review.
        measurements: in this unit.
        labels: in this format.
        promise: marks the results that can be accepted. Labels have the default one.
    """

    shown_thresh: float | None = None
    pictures: bool = False
    yolo: bool = False
    measurements: Unit | None = None
    labels: str | None = None
    promise: Promise | None = None


class _Prepared(NamedTuple):
    shape: tuple[int, ...]
    inputs: dict


def predict(predictor: Predictor, sources: Sequence[Source], output: Path, wanted: Wanted) -> None:
    """Writes COCO results, and images.json, which gives their image and category ids meaning.

    Raises for the files that could not be read or written, once all the others are done.
    """
    if wanted.measurements and not predictor.has_masks:
        raise UserError("--measure needs a run with masks: train on labels that have polygons")
    outputs = Outputs(output, "predict", [source.path for source in sources])
    names = OutputNames(sources, reserved=[CLASS_LIST.stem] if wanted.yolo else [])
    derived = DerivedFiles(outputs, names, predictor.class_names)
    index_file, results_file = output / "images.json", output / "coco_instances_results.json"
    outputs.claim(index_file, results_file, *_first_files(derived, sources, wanted))
    shown_thresh = _LIKELY if wanted.shown_thresh is None else wanted.shown_thresh
    labelling = rule = None
    if wanted.labels:
        labelling = Labelling(outputs, sources, wanted.labels, _review_thresh(predictor, wanted))
    if wanted.labels or wanted.promise:
        rule = predictor.rule_for(wanted.promise or Promise())
        logger.info(rule.summary)

    findings, unread = _detect_all(predictor, sources, rule)
    categories = predictor.categories
    images, results = _as_coco(findings, names, categories)
    # An empty list of annotations would label every image as background.
    index = {"info": {}, "images": images, "categories": categories}
    outputs.write_json(index_file, index)
    outputs.write_json(results_file, results)
    logger.info(f"{len(results)} detections in {len(images)} images: {results_file}")
    if wanted.yolo:
        derived.write_labels(findings)
    if wanted.measurements:
        derived.write_measurements(above(findings, shown_thresh), wanted.measurements)
    if labelling:
        with derived.noting_failure():
            labelling.write(findings, predictor.class_names, predictor.white_levels)
    if wanted.pictures:
        derived.write_pictures(above(findings, shown_thresh), predictor.white_levels)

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


def _first_files(
    derived: DerivedFiles, sources: Sequence[Source], wanted: Wanted
) -> Iterator[Path]:
    """Those that can be named before any video is read."""
    first_frames = [(source, None if source.kind == "still" else 0) for source in sources]
    if wanted.pictures:
        yield from starmap(derived.picture_file, first_frames)
    if wanted.yolo:
        yield derived.labels / CLASS_LIST
        yield from starmap(derived.label_file, first_frames)
    if wanted.measurements:
        yield derived.measurements


def _review_thresh(predictor: Predictor, wanted: Wanted) -> float:
    """By default, the score at which a person has the fewest boxes to add and to delete."""
    if wanted.shown_thresh is not None:
        return wanted.shown_thresh
    calibration = predictor.trained.settings.calibration
    has_hits = calibration and calibration.held_out.boxes["is_first"].any()
    return calibration.held_out.best_threshold() if calibration and has_hits else _LIKELY


def _detect_all(
    predictor: Predictor, sources: Sequence[Source], rule: Rule | None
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
            findings[frame.source][frame.number] = _found(outcome, rule)
    return findings, list(failures.values())


def _found(instances: Instances, rule: Rule | None) -> Found:
    results = to_results(instances)
    if rule:
        verdicts = rule.accepts(instances).tolist(), rule.chances(instances).tolist()
        for result, accepted, chance in zip(results, *verdicts, strict=True):
            result.update(accepted=accepted, chance=chance)
    height, width = instances.image_size
    return Found(height, width, results)


def _prepare(predictor: Predictor, frame: Frame) -> _Prepared:
    image = frame.read()
    return _Prepared(image.shape[:2], predictor.prepare(image, str(frame.source.path)))


def _detect(
    predictor: Predictor, prepared: Iterable[tuple[Frame, Any]]
) -> Iterator[tuple[Frame, Instances | UserError]]:
    """Only neighbours of one size share a pass, as padding would change their results."""
    batch_size = 1 if predictor.model.device.type == "cpu" else TEST_BATCH  # a CPU gains nothing
    for shape, alike in groupby(prepared, lambda pair: getattr(pair[1], "shape", None)):
        if shape is None:  # errors
            yield from alike
        else:
            for batch in batched(alike, batch_size):
                yield from _detect_batch(predictor, batch)


def _detect_batch(
    predictor: Predictor, batch: Sequence[tuple[Frame, _Prepared]]
) -> list[tuple[Frame, Instances | UserError]]:
    try:
        outputs = predictor.run([prepared.inputs for _, prepared in batch])
    except (RuntimeError, MemoryError) as error:  # such as masks too large for the memory
        cause = str(error)
    else:
        return [
            (frame, output["instances"]) for (frame, _), output in zip(batch, outputs, strict=True)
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
