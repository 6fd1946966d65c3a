"""Trains the default recipe on several data sets, and prints each one's AP.

Run the same command again to continue, or to add sets, seeds and rows. Several processes can share
an output folder if they have different sets.
"""

import argparse
import logging
import statistics
from pathlib import Path

from iou_d2.analysis.comparison import BASELINE, Comparison

from .harness import show
from .suite_sets import SETS, read, write_coco


def prepared(name: str, folder: Path, output: Path, on_slice: bool) -> list[str]:
    """The overrides for a set, whose splits are written as COCO files once."""
    train, val = output / name / "train.json", output / name / "val.json"
    if not val.exists():
        splits = SETS.get(name, read)(folder.absolute())
        if on_slice:
            write_coco(splits[0], whole := output / name / "whole.json")
            splits = read(whole)
        for dataset, path in zip(splits, (train, val), strict=True):
            write_coco(dataset, path)
    return [f"data.train_json={train}", f"data.val_json={val}"]


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.suite", description=__doc__)
    add = parser.add_argument
    add("sets", nargs="+", metavar="NAME=DIR", help=f"any export, or a clone of {', '.join(SETS)}")
    add("--output", type=Path, required=True)
    add("--steps", type=int, help="default: the recipe's own length")
    add("--seeds", type=int, nargs="+", default=[0])
    add("--methods", action="append", help="a row, as for `iou-d2 compare`; may be repeated")
    add("--slice", action="store_true", help="score a part of the training set, to choose settings")
    args = parser.parse_args()
    logging.getLogger("iou_d2").setLevel(logging.INFO)
    logging.getLogger("iou_d2").addHandler(logging.StreamHandler())

    output = args.output.absolute() / ("slice" if args.slice else "reported")
    texts, rows = args.methods or [BASELINE], []
    length = [f"train.max_iter={args.steps}"] if args.steps else []
    for name, folder in (word.split("=", 1) for word in args.sets):
        settings = [
            *prepared(name, Path(folder), output, args.slice),
            *length,
            "train.report=False",
        ]
        comparison = Comparison(
            "auto.py", settings, output / name / f"steps_{args.steps or 'auto'}"
        )
        cells = []
        for recipe in comparison.recipes(texts).values():
            scores = [comparison.result(recipe, seed)["bbox/AP"] for seed in args.seeds]
            spread = f" ± {statistics.stdev(scores):.1f}" if len(scores) > 1 else ""
            cells.append(f"{statistics.mean(scores):.1f}{spread}")
        rows.append([name, *cells])
    show("Box AP", ["set", *texts], rows)


if __name__ == "__main__":
    main()
