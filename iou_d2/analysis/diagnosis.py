"""Where a detector loses its AP, from its detections alone."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pycocotools.mask as rle

from ..data.dataset import Dataset, class_names
from ..evaluation.scoring import resampled_aps, score

CAUSES = ("loose boxes", "wrong classes", "false alarms", "misses")
# A detection finds an object from the first IoU on, and is a loose try at it from the second.
_FOUND, _NEAR = 0.5, 0.1
_MOST_CLASSES = 20  # in the confusion matrix
_RESAMPLES = 200


@dataclass
class Judged:
    """One detection. `fault` is "" for a hit, and `target` the object that it is nearest to."""

    result: dict
    fault: str
    target: dict | None


def judge(record: dict, results: list[dict]) -> list[Judged]:
    """By falling score. Hits are matched first, so that no other detection takes their object."""
    results = sorted(results, key=lambda result: -result["score"])
    objects = record["annotations"]
    if not (results and objects):
        return [Judged(result, "false alarms", None) for result in results]
    crowds = np.array([bool(item["iscrowd"]) for item in objects])
    ious = rle.iou(
        [item["bbox"] for item in results], [item["bbox"] for item in objects], crowds.tolist()
    )
    same = np.equal.outer(
        [item["category_id"] for item in results], [item["category_id"] for item in objects]
    )
    free = ~crowds
    judged: dict[int, Judged] = {}
    for fault, allowed in [
        ("", same & (ious >= _FOUND)),
        ("wrong classes", ~same & (ious >= _FOUND)),
        ("loose boxes", same & (ious >= _NEAR) & (ious < _FOUND)),
    ]:
        for k, result in enumerate(results):
            if k not in judged and (options := allowed[k] & free).any():
                best = int(np.argmax(ious[k] * options))
                judged[k], free[best] = Judged(result, fault, objects[best]), False
    in_crowd = (same & crowds & (ious >= _FOUND)).any(1)
    return [
        judged.get(k) or Judged(result, "false alarms", None)
        for k, result in enumerate(results)
        if k in judged or not in_crowd[k]
    ]


class Diagnosis:
    def __init__(self, dataset: Dataset, results: list[list[dict]]) -> None:
        self.dataset, self.results = dataset, results
        self.ap = score(dataset, results).summary()["AP"]
        self.judged = [judge(*pair) for pair in zip(dataset.records, results, strict=True)]
        rows = [
            (judged.result["score"], not judged.fault, image)
            for image, own in enumerate(self.judged)
            for judged in own
        ]
        scores, hits, images = np.reshape(sorted(rows, key=lambda row: -row[0]), (-1, 3)).T
        self.scores, self._hits, self._images = scores, hits, images.astype(int)
        self._objects = np.array(
            [
                sum(not item["iscrowd"] for item in record["annotations"])
                for record in dataset.records
            ]
        )
        self.threshold = self._best_threshold(np.ones(len(dataset)))

    def _best_threshold(self, times: np.ndarray) -> float:
        """By F1, with each image counted so many `times`."""
        if not len(self.scores):
            return 0.0
        weights = times[self._images]
        f1 = (weights * self._hits).cumsum() / (weights.cumsum() + times @ self._objects)
        # Rounded down, so that the detection at the best point still passes.
        return np.floor(100 * self.scores[f1.argmax()]).item() / 100

    def _at(self, threshold: float, times: np.ndarray) -> tuple[float, float]:
        """The precision and the recall, in percent."""
        weights = times[self._images] * (self.scores >= threshold)
        found = 100 * float(weights @ self._hits)
        return found / max(weights.sum(), 1), found / (times @ self._objects)

    def intervals(self) -> dict[str, list[float]]:
        """The middle nine tenths of each figure, over images that are drawn with replacement."""
        count = len(self.dataset)
        draws = np.random.default_rng(0).multinomial(count, [1 / count] * count, _RESAMPLES)
        draws = draws[draws @ self._objects > 0]
        precisions, recalls = zip(
            *(self._at(self.threshold, times) for times in draws), strict=True
        )
        figures: dict[str, Any] = {
            "AP": resampled_aps(self.dataset, self.results, draws),
            "threshold": list(map(self._best_threshold, draws)),
            "precision": precisions,
            "recall": recalls,
        }
        return {
            name: np.quantile(values, [0.05, 0.95]).tolist() for name, values in figures.items()
        }

    def ap_lost(self) -> dict[str, float]:
        """What each cause gives back when they are mended in turn. With the AP, they make 100."""

        def mended(judged: Judged, step: int) -> list[dict]:
            if judged.target is None:
                return [judged.result] if step < 2 else []
            if judged.fault == "wrong classes" and step < 1:
                return [judged.result]
            return [judged.result | {key: judged.target[key] for key in ("bbox", "category_id")}]

        steps = (
            [
                [result for judged in image for result in mended(judged, step)]
                for image in self.judged
            ]
            for step in range(3)
        )
        levels = [
            self.ap,
            *(score(self.dataset, mended_results).summary()["AP"] for mended_results in steps),
            100.0,
        ]
        return dict(zip(CAUSES, np.diff(levels).tolist(), strict=True))

    def kept(self, index: int) -> list[Judged]:
        return [judged for judged in self.judged[index] if judged.result["score"] >= self.threshold]

    def worst_images(self, count: int) -> list[tuple[int, int, int]]:
        """(position, objects missed, wrong detections) at the threshold, the worst first."""
        rows = []
        for k, record in enumerate(self.dataset.records):
            hits = sum(not judged.fault for judged in self.kept(k))
            objects = sum(not item["iscrowd"] for item in record["annotations"])
            rows.append((k, objects - hits, len(self.kept(k)) - hits))
        return sorted((row for row in rows if row[1] + row[2]), key=lambda row: -row[1] - row[2])[
            :count
        ]

    def _confusion(self) -> dict[str, Any]:
        """Rows are true classes and columns detected ones. The rarest share one."""
        counts, names = self.dataset.class_counts(), class_names(self.dataset.categories)
        shown = sorted(k for k, _ in counts.most_common(_MOST_CLASSES))
        others = ["(others)"] if len(names) > len(shown) else []
        labels = [*(names[k] for k in shown), *others, "(nothing)"]
        place = {k: row for row, k in enumerate(shown)}
        matrix = np.zeros((len(labels), len(labels)), int)
        for k, record in enumerate(self.dataset.records):
            matched = set()
            for judged in self.kept(k):
                target = judged.target if judged.fault in ("", "wrong classes") else None
                row = place.get(target["category_id"], -2) if target else -1
                matrix[row, place.get(judged.result["category_id"], -2)] += 1
                matched.add(id(target))
            for item in record["annotations"]:
                matrix[place.get(item["category_id"], -2), -1] += not (
                    item["iscrowd"] or id(item) in matched
                )
        return {"labels": labels, "counts": matrix.tolist()}

    def summary(self) -> dict[str, Any]:
        grid = np.arange(1, 20) / 20
        once = np.ones(len(self.dataset))
        points = (self._at(threshold, once) for threshold in [*grid, self.threshold])
        precision, recall = map(list, zip(*points, strict=True))
        return {
            "ap_lost": self.ap_lost(),
            "intervals": self.intervals(),
            "suggested": {
                "threshold": self.threshold,
                "precision": precision.pop(),
                "recall": recall.pop(),
            },
            "by_score_threshold": {
                "x": grid.tolist(),
                "series": {"precision": precision, "recall": recall},
            },
            "confusion": self._confusion(),
        }
