"""One self-contained HTML page about a run, and the same numbers as JSON."""

import base64
import logging
from collections.abc import Callable, Sequence
from functools import partial
from html import escape
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from ..data.dataset import Dataset
from ..data.images import read_image
from ..data.sources import load_split
from ..drawing import close_up, gallery
from ..engine.evaluation import HEADLINE, scored_tasks
from ..engine.predictor import Predictor
from ..errors import UserError
from ..files import write_json, write_text
from . import plots
from .localisation import Example, Localisation

logger = logging.getLogger(__name__)

# key in the numbers -> title, how to read it, and how to draw it
_FIGURES: dict[str, tuple[str, str, Callable[[dict], bytes]]] = {
    "ap_by_threshold": (
        "AP by IoU threshold",
        "Tighter boxes raise the right end of the curve.",
        partial(plots.lines, x_label="IoU threshold", y_label="AP"),
    ),
    "confidence": (
        "Confidence against true IoU",
        "Boxes before NMS whose true IoU is above 0.5. The higher r, the better that number tells "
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

_STYLE = """
body { font: 16px/1.45 system-ui, sans-serif; margin: 2rem auto; max-width: 72rem; padding: 0 1rem;
       color: #222; background: white }
.figures { display: grid; gap: 1rem 2.5rem;
           grid-template-columns: repeat(auto-fill, minmax(min(26rem, 100%), 1fr)) }
h1 { overflow-wrap: anywhere } h2 { font-size: 1.15rem; margin-bottom: 0 }
p { color: #555; margin-top: .3rem } img { max-width: 100% }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
td, th { padding: .25rem .8rem; text-align: right; border-bottom: 1px solid #ddd }
td:first-child { text-align: left; overflow-wrap: anywhere }
"""


def write_report(predictor: Predictor, title: str, output: Path, max_images: int) -> None:
    dataset = _validation_sample(predictor, max_images)
    localisation = Localisation(predictor.model, dataset)
    numbers = {"images": len(dataset.records), **localisation.measure(predictor.cfg)}
    write_json(output.with_suffix(".json"), numbers)
    write_text(output, _page(title, Path(dataset.source).name, numbers, localisation.examples))
    logger.info(f"The report is {output}, and its numbers are in {output.with_suffix('.json')}")


def _validation_sample(predictor: Predictor, count: int) -> Dataset:
    dataset = load_split(predictor.cfg, "val")
    if dataset is None:
        raise UserError("a report needs validation data: add --set data.val_json=FILE")
    dataset = dataset.with_classes(predictor.categories)
    chosen = np.random.default_rng(0).permutation(len(dataset.records))[:count]
    dataset.records = [dataset.records[index] for index in sorted(chosen)]
    scored_tasks(predictor.cfg, dataset)
    return dataset


def examples_picture(examples: Sequence[Example], count: int) -> np.ndarray:
    """Evenly spread from the largest gain in IoU to the largest loss, so as to flatter nothing."""
    ordered = sorted(examples, key=lambda x: x.ious[0] - x.ious[1])
    count = min(count, len(ordered))
    shown = [ordered[int((k + 0.5) * len(ordered) / count)] for k in range(count)]
    tiles = [
        close_up(
            read_image(x.file_name),
            x.before,
            x.after,
            x.truth,
            "IoU {:.2f} to {:.2f}".format(*x.ious),
        )
        for x in shown
    ]
    return gallery(tiles, with_truth=True)


def _image(content: bytes, kind: str, description: str) -> str:
    source = f"data:image/{kind};base64,{base64.b64encode(content).decode()}"
    return f'<img alt="{escape(description)}" src="{source}">'


def _table(headers: Sequence[str], rows: Sequence[Sequence[Any]]) -> str:
    head = "".join(f"<th>{escape(text)}</th>" for text in headers)
    cells = (
        "".join(f"<td>{escape(x) if isinstance(x, str) else f'{x:.1f}'}</td>" for x in row)
        for row in rows
    )
    return f"<table><tr>{head}</tr>{''.join(f'<tr>{row}</tr>' for row in cells)}</table>"


def _page(title: str, source: str, numbers: dict[str, Any], examples: Sequence[Example]) -> str:
    metrics = [
        [name, *(values[key] for key in HEADLINE)] for name, values in numbers["metrics"].items()
    ]
    figures = "".join(
        f"<section><h2>{heading}</h2><p>{advice}</p>"
        f"{_image(draw(numbers[key]), 'png', heading)}</section>"
        for key, (heading, advice, draw) in _FIGURES.items()
        if key in numbers
    )
    by_class = numbers["ap_by_class"]
    rows = list(zip(by_class["x"], *by_class["series"].values(), strict=True))
    parts = [
        f'<!doctype html><html lang="en"><meta charset="utf-8"><title>{escape(title)}</title>',
        f'<meta name="viewport" content="width=device-width"><style>{_STYLE}</style>',
        f"<h1>{escape(title)}</h1>",
        f"<p>Measured on {numbers['images']} images of {escape(source)}.</p>",
        _table(["", *HEADLINE], metrics),
        f'<div class="figures">{figures}</div>',
        f"<h2>AP by class</h2>{_table(['', *by_class['series']], rows)}",
    ]
    if examples:
        picture = cv2.imencode(".jpg", examples_picture(examples, 12))[1].tobytes()
        parts.append("<h2>Before and after</h2><p>From the most improved to the least.</p>")
        parts.append(_image(picture, "jpeg", "Boxes of plain NMS and of this model"))
    return "\n".join([*parts, "</html>\n"])
