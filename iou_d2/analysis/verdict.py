"""The report's opening: what the measurements say, and what to run next."""

import shlex
from pathlib import Path
from statistics import mean
from typing import Any

from omegaconf import DictConfig

from ..config.shorthands import size_at_test

# Training has converged if its last quarter gained less than this much AP or, where it was not
# evaluated along the way, lowered the loss by less than this share. Much of a loss never goes,
# so it can fall by 6% with several AP still to gain.
_AP_GAIN, _LOSS_FALL = 1.0, 0.03
_FEWEST_IMAGES = 5  # for drawing from them to say anything about others


def progress(history: list[dict]) -> dict[str, Any]:
    """The loss curve and whether it had levelled off, from the lines of metrics.json."""
    losses = [(row["iteration"] + 1, row["total_loss"]) for row in history if "total_loss" in row]
    if len(losses) < 4:
        return {}
    steps, values = zip(*losses, strict=True)
    quarter = len(values) // 4
    fall = 1 - mean(values[-quarter:]) / max(mean(values[-2 * quarter : -quarter]), 1e-9)
    evidence, converged = f"the loss fell by {fall:.0%} in the last quarter", fall < _LOSS_FALL
    scored = [row for row in history if "bbox/AP" in row]
    if earlier := [row["bbox/AP"] for row in scored if 0.5 <= row["iteration"] / steps[-1] <= 0.8]:
        gain = scored[-1]["bbox/AP"] - earlier[-1]
        evidence, converged = f"AP changed by {gain:+.1f} in the last quarter", gain < _AP_GAIN
    return {
        "loss": {"x": list(steps), "series": {"total loss": list(values)}},
        "converged": converged,
        "convergence": evidence,
    }


def verdict(numbers: dict[str, Any], cfg: DictConfig, run: Path) -> dict[str, Any]:
    lost, point = numbers["ap_lost"], numbers["suggested"]
    ranked = sorted(lost, key=lost.get, reverse=True)
    shares = [f"{max(lost[cause], 0):.1f} to {cause}" for cause in ranked]
    sentences = [
        f"This model scores {numbers['metrics']['this model']['AP']:.1f} AP. Of the rest, it loses "
        f"{', '.join(shares[:-1])} and {shares[-1]}.",
        f"At a score threshold of {point['threshold']:.2f}, it finds {point['recall']:.0f}% of the "
        f"objects, and {point['precision']:.0f}% of its detections are right.",
    ]
    if "intervals" in numbers:
        sentences.append(_uncertainty(numbers["intervals"], numbers["images"]))
    for kind, counts in numbers.get("sizes", {}).items():
        sentences.append(
            f"{counts['objects']} objects are too {kind} for this run's scales, at "
            f"{'under' if kind == 'small' else 'over'} {counts['limit']} px in the detector's "
            f"input, and it misses {counts['missed']} of them."
        )
    if "converged" in numbers:
        state = "had levelled off" if numbers["converged"] else "had not converged"
        sentences.append(f"Training {state}: {numbers['convergence']}.")
    advice, words = _next_step(ranked[0], numbers, cfg, run)
    return {"sentences": [*sentences, advice], "command": shlex.join(["iou-d2", *map(str, words)])}


def _uncertainty(intervals: dict[str, list[float]], images: int) -> str:
    if images < _FEWEST_IMAGES:
        return f"These figures are of only {images} images, too few even to tell their uncertainty."
    ap, threshold, precision, recall = (
        "{:.{digits}f} to {:.{digits}f}".format(*intervals[name], digits=digits)
        for name, digits in (("AP", 1), ("threshold", 2), ("precision", 0), ("recall", 0))
    )
    return (
        f"With {images} images, the 90% intervals are {ap} for the AP, {threshold} for the best "
        f"threshold, {recall}% for the objects found and {precision}% for the right detections."
    )


def _next_step(cause: str, numbers: dict[str, Any], cfg: DictConfig, run: Path) -> tuple[str, list]:
    def again(name: str, *settings: object) -> list:
        return [
            "train",
            "--config-file",
            run / "config.yaml",
            *settings,
            f"train.output_dir={run}_{name}",
        ]

    threshold = numbers["suggested"]["threshold"]
    use = ["predict", run, "IMAGES", "--output", "found", "--score-thresh", threshold, "--pictures"]
    if sum(numbers["ap_lost"].values()) < _AP_GAIN:
        return "There is little left to gain. To use the model:", use
    labels = cfg.data.path or cfg.data.train_json
    size = size_at_test(cfg)
    trains_detector = not cfg.model.get("freeze_detector")
    sizes = numbers.get("sizes", {})
    if trains_detector and "small" in sizes:
        return "Larger images would show them:", again("larger", f"train.image_size={2 * size}")
    if trains_detector and "large" in sizes:
        return "Smaller images would show them whole:", again(
            "smaller", f"train.image_size={max(32, size // 2)}"
        )
    if trains_detector and not numbers.get("converged", True):
        return "Training for longer should gain the most:", again(
            "longer", f"train.max_iter={2 * cfg.train.max_iter}"
        )
    if cause == "loose boxes" and not cfg.model.get("zoom"):
        start = f"train.init_checkpoint={run / 'model_final.pth'}"
        return "Zoom tightens the boxes in a few minutes:", again(
            "zoom", "--methods", "zoom,freeze", start
        )
    if cause == "loose boxes" and labels:
        root = cfg.data.train_image_root or cfg.data.image_root
        where = ["--image-root", root] if root and not cfg.data.path else []
        advice = "Boxes can only be as tight as the labels, so look for loose ones:"
        return advice, ["audit", labels, *where, "--output", f"{run}_audit"]
    if cause == "misses" and trains_detector and size:
        return "Missed objects are often small, so try larger images:", again(
            "larger", f"train.image_size={size * 3 // 2}"
        )
    advice = (
        "More labelled images like the worst ones below would help most. To use the model as it is:"
    )
    return advice, use
