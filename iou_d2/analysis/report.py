"""One self-contained HTML page about a run, and the same numbers as JSON."""

import json
import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from omegaconf import DictConfig

from .. import page
from ..data.dataset import Dataset
from ..data.images import WhiteLevels, encode_image, read_image
from ..data.loaders import TestLoader
from ..drawing import AFTER, BEFORE, TRUTH, close_up, draw_boxes, draw_outline, gallery
from ..engine import builders
from ..errors import UserError, listing
from ..evaluation.evaluator import HEADLINE
from ..inference import TrainedModel, open_run
from ..inference.opening import Run
from ..lazy import build, plain
from ..masks import Patch
from ..outputs import Outputs
from . import plots
from .diagnosis import Diagnosis
from .localisation import THIS_MODEL, Example, Localisation
from .mask_quality import mask_quality
from .object_sizes import size_causes
from .paper_figures import PaperFigures
from .verdict import progress, verdict

logger = logging.getLogger(__name__)

_IMAGES_AFTER_TRAINING = 200  # which keeps the report short beside a training on a CPU
_WORST_IMAGES, _EXAMPLES, _PICTURE_SIDE = 8, 12, 520

# key in the numbers -> title, how to read it, and how to draw it
Figures = dict[str, tuple[str, str, Callable[[dict], bytes]]]

_FIRST_FIGURES: Figures = {
    "by_score_threshold": (
        "Precision and recall",
        "A detection is right at IoU 0.5. The suggested threshold has the best balance (F1).",
        partial(plots.lines, x_label="score threshold", y_label="%"),
    ),
    "confusion": (
        "Confusion",
        "At the suggested threshold. The last column is misses, and the last row false alarms.",
        plots.matrix,
    ),
    "loss": (
        "Training loss",
        "A curve that still falls at the end asks for more steps.",
        partial(plots.lines, x_label="step", y_label="loss"),
    ),
    "ap_by_threshold": (
        "AP by IoU threshold",
        "Tighter boxes raise the right end of the curve.",
        partial(plots.lines, x_label="IoU threshold", y_label="AP"),
    ),
    "confidence": (
        "Confidence against true IoU",
        "The detections that found an object. A predicted IoU should lie along the diagonal. "
        "If the run was calibrated on these images, others will fit a little less well.",
        plots.confidence_clouds,
    ),
}
_PAPERS_FIGURES: Figures = {
    "confidence_before_nms": (
        "Confidence before NMS",
        "Boxes whose true IoU is above 0.5. The higher r, the better that number tells "
        "a tight box from a loose one.",
        plots.confidence_clouds,
    ),
    "recall_by_threshold": (
        "Recall after suppression",
        "The gap below “no NMS” is tight boxes that suppression threw away.",
        partial(plots.lines, x_label="IoU threshold", y_label="objects found, %"),
    ),
    "ap_by_step": (
        "AP by refinement step",
        "Each starts from the detections of plain NMS. Scores stay as they are, and no box stops "
        "early.",
        partial(plots.lines, x_label="steps", y_label="AP"),
    ),
    "stage_histograms": (
        "What each cascade stage receives",
        "Later stages should get more boxes of high IoU.",
        partial(plots.lines, x_label="IoU of the input box", y_label="boxes"),
    ),
    "stage_regression": (
        "What each cascade stage makes of it",
        "Above the dotted line, a stage tightens its input.",
        partial(
            plots.lines,
            x_label="IoU of the input box",
            y_label="mean IoU of the output",
            diagonal=True,
        ),
    ),
    "sampled_negatives": (
        "IoU of sampled negatives",
        "If the curves differ much, iou_balanced would train on harder negatives than random "
        "sampling does.",
        partial(
            plots.lines, x_label="IoU with the nearest object", y_label="share of negatives, %"
        ),
    ),
    "score_by_rank": (
        "Scores of positives by hierarchical rank",
        "Rank 0 is the tightest box of its class in an image. PISA aims to make this curve fall.",
        partial(
            plots.lines,
            x_label="IoU-HLR within the class, %",
            y_label="mean score of the true class",
        ),
    ),
}


def write_report(
    trained: TrainedModel, output: Path, max_images: int = 500, papers: bool = False
) -> None:
    """`papers` adds the figures of the four papers."""
    run, figures = trained.run, output.with_suffix(".json")
    if "backbone" not in run.cfg.model:
        raise UserError(f"{run.folder.path} has no detector to report on, only a refiner")
    outputs = Outputs(output.parent, "report")
    outputs.claim(output, figures)
    sample = _validation_sample(run, max_images)
    room = max(trained.settings.max_detections, sample.detection_limit())
    trained = TrainedModel(trained.model, replace(trained.settings, max_detections=room))
    paper_figures = PaperFigures(trained.model) if papers else None
    loader = TestLoader(dataset=sample.records, mapper=builders.build_test_mapper(run.cfg))
    localisation = Localisation(trained, loader, sample)
    dataset = localisation.dataset
    diagnosis = Diagnosis(dataset, localisation.results[THIS_MODEL])

    numbers = localisation.summary() | diagnosis.summary() | progress(run.folder.history())
    numbers |= {"images": len(dataset), "data": dataset.source, "weights": run.weights_file}
    numbers |= mask_quality(diagnosis, localisation.results[THIS_MODEL])
    numbers["sizes"] = size_causes(diagnosis, run.cfg, trained.settings.scales)
    if paper_figures:
        numbers |= paper_figures.measure(build(run.cfg, "dataloader.test.mapper"), dataset)
    numbers["verdict"] = said = verdict(numbers, run.cfg, run.folder.path.absolute())
    outputs.write(figures, json.dumps(numbers).encode())
    parts = _parts(numbers, diagnosis, localisation.examples(), plain(run.cfg.data.white_levels))
    outputs.write(output, page.document(run.folder.path.resolve().name, parts))
    logger.info("\n".join(["", *said["sentences"], f"  {said['command']}", ""]))
    logger.info(f"The report is {output}, and its numbers are in {figures}")
    if failures := sorted(loader.failures):
        raise UserError(
            f"the report is done, but without {len(failures)} images:{listing(failures)}"
        )


def report_on_training(cfg: DictConfig) -> None:
    folder = Path(cfg.train.output_dir)
    trained = open_run(folder, overrides=[f"train.device={cfg.train.device}"], trust=True)
    write_report(trained, folder / "report.html", _IMAGES_AFTER_TRAINING)


def _validation_sample(run: Run, count: int) -> Dataset:
    dataset = builders.read_data(run.cfg, "val").val
    if dataset is None:
        raise UserError("a report needs validation data: add --set data.val_json=FILE")
    dataset = builders.as_configured(run.cfg, "val", dataset, run.categories)
    chosen = np.random.default_rng(0).permutation(len(dataset))[:count]
    dataset = dataset.with_records([dataset[index] for index in sorted(chosen.tolist())])
    if not dataset.objects():
        raise UserError(f"{dataset.source} has no objects to evaluate on")
    return dataset


def examples_picture(
    examples: Sequence[Example], count: int, levels: WhiteLevels | None = None
) -> np.ndarray:
    """Evenly spread from the largest gain in IoU to the largest loss, so as to flatter nothing."""
    ordered = sorted(examples, key=lambda example: example.ious[0] - example.ious[1])
    count = min(count, len(ordered))
    shown = [ordered[int((k + 0.5) * len(ordered) / count)] for k in range(count)]
    tiles = []
    for file_name, before, after, truth, ious, shapes in shown:
        image, caption = read_image(file_name, levels), "IoU {:.2f} to {:.2f}".format(*ious)
        masks = [Patch.of(shape, image.shape[:2]) if shape else None for shape in shapes]
        tiles.append(close_up(image, before, after, truth, caption, masks=masks))
    return gallery(tiles, with_truth=True)


def _worst_images(diagnosis: Diagnosis, levels: WhiteLevels | None) -> list[str]:
    cards = []
    for index, missed, wrong in diagnosis.worst_images(_WORST_IMAGES):
        record = diagnosis.dataset[index]
        scale = _PICTURE_SIDE / max(record["height"], record["width"])
        size = [max(1, round(scale * record[side])) for side in ("width", "height")]
        picture = cv2.resize(
            read_image(record["file_name"], levels), size, interpolation=cv2.INTER_AREA
        )
        drawn = [(item["bbox"], TRUTH) for item in record["annotations"]]
        drawn += [
            (judged.result["bbox"], BEFORE if judged.fault else AFTER)
            for judged in diagnosis.kept(index)
        ]
        for (x, y, width, height), colour in drawn:
            draw_boxes(picture, [[scale * v for v in (x, y, x + width, y + height)]], colour)
        for judged in diagnosis.kept(index):
            if shape := judged.result.get("segmentation"):
                mask = Patch.of(shape, shape["size"])
                draw_outline(picture, mask, BEFORE if judged.fault else AFTER, scale)
        cards.append(
            page.card(encode_image(picture), f"{record['name']}\n{missed} missed, {wrong} wrong")
        )
    return cards


def _figures(numbers: dict[str, Any], figures: Figures) -> str:
    sections = (
        page.section(heading, advice, page.image(draw(numbers[key]), heading))
        for key, (heading, advice, draw) in figures.items()
        if key in numbers
    )
    return page.group("figures", sections)


def _mask_scores(metrics: dict[str, Any] | None) -> list[str]:
    if not metrics:
        return []
    advice = "The second row is Boundary AP, which also compares the bands along the outlines."
    if "area_error" in metrics:
        advice += (
            f" In the median, an object's area is off by {metrics['area_error']:.1f}%. With its "
            f"sign, the median error is {metrics['area_bias']:+.1f}%."
        )
    rows = ([name, *(metrics[name][key] for key in HEADLINE)] for name in ("masks", "boundaries"))
    return [page.section("Masks", advice, page.table(["", *HEADLINE], rows))]


def _parts(
    numbers: dict[str, Any],
    diagnosis: Diagnosis,
    examples: Sequence[Example],
    levels: WhiteLevels | None,
) -> list[str]:
    said, by_class = numbers["verdict"], numbers["ap_by_class"]
    metrics = (
        [name, *(values[key] for key in HEADLINE)] for name, values in numbers["metrics"].items()
    )
    parts = [
        page.group(
            "verdict",
            [
                *(page.text("p", sentence) for sentence in said["sentences"]),
                page.text("pre", said["command"]),
            ],
        ),
        page.section(
            "Scores",
            f"Of {numbers['weights']}, on {numbers['images']} images of {numbers['data']}.",
            page.table(["", *HEADLINE], metrics),
        ),
        *_mask_scores(numbers.get("mask_metrics")),
        _figures(numbers, _FIRST_FIGURES),
        page.section(
            "The worst images",
            "Labels are white, right detections blue and wrong ones orange. Check the labels too.",
            page.group("cards", _worst_images(diagnosis, levels)),
        ),
        page.section(
            "AP by class",
            "Classes with few objects vary the most from run to run.",
            page.table(
                ["", *by_class["series"]],
                zip(by_class["x"], *by_class["series"].values(), strict=True),
            ),
        ),
    ]
    if examples:
        picture = encode_image(examples_picture(examples, _EXAMPLES, levels))
        shown = page.image(picture, "Boxes before and after tightening")
        parts.append(
            page.section("Before and after", "From the most improved to the least.", shown)
        )
    return [*parts, _figures(numbers, _PAPERS_FIGURES)]
