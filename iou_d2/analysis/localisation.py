"""How tight a model's boxes are, from its detections with and without its tightening steps."""

from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm

from ..calibration.held_out import FOUND, same_class_ious
from ..data.dataset import Dataset, class_names
from ..data.loaders import TestLoader
from ..evaluation.evaluator import to_results
from ..evaluation.scoring import score
from ..inference import TrainedModel
from ..masks import Segmentation
from ..modeling import Suppression, views

THIS_MODEL = "this model"
_MAX_POINTS = 2000  # in a scatter plot


class Example(NamedTuple):
    """One object. Boxes are x1, y1, x2, y2."""

    file_name: str
    before: list[float]
    after: list[float]
    truth: list[float]
    ious: tuple[float, float]
    masks: list[Segmentation | None]  # in the boxes' order


class Localisation:
    """
    Attributes:
        dataset: the images that could be read.
        results: for the model and each simpler form of it, the COCO results of each image.
    """

    def __init__(self, trained: TrainedModel, loader: TestLoader, dataset: Dataset) -> None:
        forms = _simpler_forms(trained)
        self.results: dict[str, list[list[dict]]] = {name: [] for name in forms}
        records, seen = {record["file_name"]: record for record in dataset.records}, []
        for inputs in tqdm(loader, "Measuring", leave=False, mininterval=1):
            seen.append(records[inputs[0]["file_name"]])
            for name, model in forms.items():
                self.results[name].append(to_results(model(inputs)[0]["instances"]))
        self.dataset = dataset.with_records(seen)

    def summary(self) -> dict[str, Any]:
        scores = {name: score(self.dataset, results) for name, results in self.results.items()}
        ours = scores[THIS_MODEL]
        present = ~np.isnan(ours.by_class[0])
        return self._predicted_ious() | {
            "metrics": {name: each.summary() for name, each in scores.items()},
            "ap_by_threshold": {
                "x": ours.thresholds.tolist(),
                "series": {name: each.at_thresholds().tolist() for name, each in scores.items()},
            },
            "ap_by_class": {
                "x": np.array(class_names(self.dataset.categories), object)[present].tolist(),
                "series": {
                    name: each.by_class.mean(0)[present].tolist() for name, each in scores.items()
                },
            },
        }

    def _predicted_ious(self) -> dict[str, Any]:
        rows = []
        for record, results in zip(self.dataset.records, self.results[THIS_MODEL], strict=True):
            judged = [result for result in results if result.get("pred_iou")]
            true_ious = _overlaps(judged, record["annotations"]).max(1, initial=0)
            rows += [
                (true_iou, result["score"], result["pred_iou"])
                for result, true_iou in zip(judged, true_ious, strict=True)
                if true_iou >= FOUND
            ]
        return {"confidence": confidence_figure(np.array(rows))} if len(rows) > 2 else {}

    def examples(self) -> list[Example]:
        """From each image an object at random, with the best detection of it on each side."""
        if len(self.results) == 1:
            return []
        rng, examples = np.random.default_rng(0), []
        after, *_, before = self.results.values()
        for record, *sides in zip(self.dataset.records, before, after, strict=True):
            if not record["annotations"]:
                continue
            target = record["annotations"][rng.integers(len(record["annotations"]))]
            ious = [_overlaps(results, [target])[:, 0] for results in sides]
            if all((values > FOUND).any() for values in ious):
                first, second = (int(np.argmax(values > FOUND)) for values in ious)
                shown = sides[0][first], sides[1][second], target
                old, new, truth = map(_corners, shown)
                change = float(ious[0][first]), float(ious[1][second])
                masks = [
                    item.get("segmentation") if "segmentation" in shown[1] else None
                    for item in shown
                ]
                examples.append(Example(record["file_name"], old, new, truth, change, masks))
        return examples


def confidence_figure(rows: np.ndarray) -> dict[str, Any]:
    """From [R, 2 or 3]: each box's true IoU, its class score and any predicted IoU."""
    labels = ["class score", "predicted IoU"][: rows.shape[1] - 1]
    true_ious, *others = np.random.default_rng(0).permutation(rows)[:_MAX_POINTS].T.tolist()
    with np.errstate(invalid="ignore", divide="ignore"):  # a constant has no correlation
        correlations = np.nan_to_num(np.corrcoef(rows.T)[0, 1:]).tolist()
    return {
        "boxes": len(rows),
        "pearson": dict(zip(labels, correlations, strict=True)),
        "x": true_ious,
        "series": dict(zip(labels, others, strict=True)),
    }


def _simpler_forms(trained: TrainedModel) -> dict[str, TrainedModel]:
    unzoomed = views.without(trained.model, "zoom")
    plain = views.edited(
        views.without(unzoomed, "voting", "refiner"),
        {"suppression": lambda own: own if own == Suppression() else Suppression()},
    )
    forms = {THIS_MODEL: trained}
    if unzoomed is not trained.model:
        forms["without zoom"] = TrainedModel(unzoomed, trained.settings)
    if plain is not unzoomed:
        forms["with plain NMS only"] = TrainedModel(plain, trained.settings)
    return forms


def _overlaps(results: list[dict], objects: list[dict]) -> np.ndarray:
    """[results, objects] IoUs, and 0 for another class or a crowd."""
    return np.where([item["iscrowd"] for item in objects], 0, same_class_ious(results, objects))


def _corners(item: dict) -> list[float]:
    x, y, width, height = item["bbox"]
    return [x, y, x + width, y + height]
