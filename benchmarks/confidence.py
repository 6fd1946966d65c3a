"""Measures calibration and promises on the held-out boxes that runs have saved."""

import argparse
from pathlib import Path

import numpy as np

from iou_d2.calibration import Calibration, HeldOut, Promise, choose_rule, logistic
from iou_d2.calibration.held_out import FOUND

from .harness import marked, show

_DRAWS, _FOLDS, _TARGET = 100, 5, 0.03
_PROMISES = [Promise(0.95, 0.8), Promise(0.9, 0.8), Promise(0.9, 0.5)]


def _of_images(held_out: HeldOut, images: np.ndarray) -> HeldOut:
    parts = [held_out.boxes[held_out.boxes["image"] == image] for image in images]
    boxes = np.concatenate(parts)
    boxes["image"] = np.repeat(np.arange(len(images)), list(map(len, parts)))
    return HeldOut(boxes, len(images), max(1, held_out.objects * len(images) // held_out.images))


def _worst_fifth(predicted: np.ndarray, true: np.ndarray) -> float:
    fifths = np.array_split((predicted - true)[predicted.argsort()], 5)
    return max(abs(fifth.mean()) for fifth in fifths)


def _calibration(held_out: HeldOut) -> list[str]:
    """Each fold of the images is predicted by a calibration on the others."""
    rng, errors = np.random.default_rng(0), []
    found = held_out.boxes[held_out.boxes["iou"] >= FOUND]
    for _ in range(_DRAWS // _FOLDS):
        folds, predicted = rng.permutation(held_out.images) % _FOLDS, found["pred_iou"].copy()
        for fold in range(_FOLDS):
            weights = Calibration.fit(
                _of_images(held_out, np.flatnonzero(folds != fold)), []
            ).with_score
            unseen = folds[found["image"]] == fold
            if weights:
                predicted[unseen] = logistic.predict_for(weights, found[unseen])
        errors.append(_worst_fifth(predicted, found["iou"]))
    judged = found[found["pred_iou"] > 0]
    after = marked(f"{np.mean(errors):.3f}", str(_TARGET), np.mean(errors) > _TARGET)
    return [f"{_worst_fifth(judged['pred_iou'], judged['iou']):.3f}", after]


def _promise(held_out: HeldOut, promise: Promise) -> list[str]:
    """The images stand for a population. Each rule is chosen on as many drawn from it."""
    by_score = held_out._replace(boxes=held_out.boxes.copy())
    by_score.boxes["pred_iou"] = 0
    cells = []
    for population in (held_out, by_score):
        rng, accepted, broken = np.random.default_rng(0), 0, 0
        for _ in range(_DRAWS):
            drawn = _of_images(population, rng.integers(held_out.images, size=held_out.images))
            chosen = choose_rule(drawn, promise).accepts_in(population.boxes)
            right = population.are_right(promise.iou)[chosen]
            accepted += len(right)
            broken += right.sum() < promise.precision * len(right)
        cells += [f"{accepted / _DRAWS / held_out.objects:.1%}", f"{broken / _DRAWS:.0%}"]
    return cells


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.confidence", description=__doc__)
    parser.add_argument("runs", nargs="+", type=Path)
    runs = {
        run.name: Calibration.load(run / "model_final.pth").held_out
        for run in parser.parse_args().runs
    }
    rows = [[name, own.images, *_calibration(own)] for name, own in runs.items()]
    headers = ["run", "images", "before", "calibrated"]
    show("The largest error in IoU of any fifth of the boxes", headers, rows, ".3f")
    rows = [
        [name, f"{promise.precision:.0%} at {promise.iou}", *_promise(own, promise)]
        for name, own in runs.items()
        for promise in _PROMISES
        if own.images >= promise.least_images
    ]
    headers = ["run", "promise", "accepted", "broken", "accepted by score alone", "broken"]
    show("Boxes accepted, as a share of the objects, and promises broken", headers, rows)


if __name__ == "__main__":
    main()
