"""The table and the plot of a comparison."""

import logging
import statistics
import time
from collections.abc import Callable, Sequence
from itertools import cycle

from detectron2.utils.events import EventStorage
from tabulate import tabulate
from tqdm import tqdm

from ..engine import builders
from ..engine.training import build_trainer
from ..evaluation.evaluator import HEADLINE, to_results
from ..inference import open_run
from . import plots
from .comparison import Comparison, Recipe

logger = logging.getLogger(__name__)

_TIMED_IMAGES, _TIMED_STEPS, _WARM_UP = 20, 9, 2


def compare(comparison: Comparison, texts: Sequence[str], seeds: Sequence[int]) -> str:
    """Runs what is missing, writes comparison.md, .json and .png, and returns the table."""
    recipes = comparison.recipes(texts)
    # Seed by seed, so that an interrupted comparison has results for every set.
    results = [
        {text: comparison.result(recipe, seed) for text, recipe in recipes.items()}
        for seed in seeds
    ]
    rows = {
        text: {key: [by_set[text][f"bbox/{key}"] for by_set in results] for key in HEADLINE}
        | _timings(comparison, recipe, seeds[0])
        for text, recipe in tqdm(recipes.items(), "Timing", leave=False)
    }
    table = _table(rows)
    outputs, stem = comparison.outputs, comparison.output / "comparison"
    outputs.write_json(stem.with_suffix(".json"), {"seeds": list(seeds), "sets": rows})
    outputs.write(stem.with_suffix(".md"), f"{table}\n".encode())
    panels = {key: [row[key] for row in rows.values()] for key in (*HEADLINE, "latency_ms")}
    panels["ms an image"] = panels.pop("latency_ms")
    outputs.write(stem.with_suffix(".png"), plots.dots(list(rows), panels), keep_earlier=False)
    return table


def _median_seconds(call: Callable[[], object], count: int) -> float:
    times = []
    for _ in range(count + _WARM_UP):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times[_WARM_UP:])


def _timings(comparison: Comparison, recipe: Recipe, seed: int) -> dict[str, list[float]]:
    """Taken afresh for all sets in a row, so that they compare even if the trainings were apart."""
    cfg = comparison.config(recipe, seed, trained=True)
    splits = builders.read_data(cfg, "train", "val")
    assert splits.train and splits.val
    trained = open_run(cfg, data=splits.val)
    classes = trained.run.categories
    val = builders.as_configured(cfg, "val", splits.val, classes)
    sample = val.records[:: max(1, len(val) // _TIMED_IMAGES)][:_TIMED_IMAGES]
    inputs = cycle(list(map(builders.build_test_mapper(cfg), sample)))
    latency = _median_seconds(
        lambda: to_results(trained([next(inputs)])[0]["instances"]), _TIMED_IMAGES
    )

    train = builders.as_configured(cfg, "train", splits.train, classes)
    trainer = build_trainer(cfg, trained.model, train, 0)
    for group in trainer.optimizer.param_groups:
        group["lr"] = 0.0
    with EventStorage() as trainer.storage:
        step = _median_seconds(trainer.run_step, _TIMED_STEPS)
    return {"latency_ms": [1000 * latency], "training_minutes": [step * cfg.train.max_iter / 60]}


def _table(rows: dict[str, dict[str, list[float]]]) -> str:
    """Changes are against the first set, seed by seed."""
    first = next(iter(rows.values()))["AP"]
    lines: list[list[str]] = []
    for text, row in rows.items():
        means = {key: statistics.mean(values) for key, values in row.items()}
        changes = [ours - theirs for ours, theirs in zip(row["AP"], first, strict=True)]
        lines.append(
            [
                "`" + text.replace("`", "'").replace("|", "\\|") + "`",
                _with_spread(row["AP"], "{:.1f}"),
                _with_spread(changes, "{:+.1f}") if lines else "",
                *(f"{means[key]:.1f}" for key in (*HEADLINE[1:], "training_minutes", "latency_ms")),
            ]
        )
    headers = ["methods", "AP", "change", *HEADLINE[1:], "training, min", "ms an image"]
    return tabulate(lines, headers, tablefmt="github", disable_numparse=True)


def _with_spread(values: list[float], form: str) -> str:
    spread = f" ± {statistics.stdev(values):.1f}" if len(values) > 1 else ""
    return form.format(statistics.mean(values)) + spread
