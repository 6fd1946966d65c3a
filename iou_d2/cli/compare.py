"""Trains and evaluates sets of methods over seeds, and writes a table and a plot."""

import argparse
from pathlib import Path

from .console import import_all
from .run_arguments import add_import_argument, add_trust_argument


def _seeds(text: str) -> list[int]:
    seeds = list(dict.fromkeys(map(int, text.split(","))))
    if min(seeds) < 0:
        raise argparse.ArgumentTypeError("seeds cannot be negative")
    return seeds


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--config-file", required=True, metavar="FILE")
    add(
        "--methods",
        action="append",
        required=True,
        metavar="SET",
        help="one row, such as baseline, iou_net,freeze or 'cascade train.max_iter=3000'. Repeat "
        "it; the first row is the reference",
    )
    add("--seeds", type=_seeds, default=[0, 1], help="comma-separated (default: 0,1)")
    add(
        "--output", required=True, type=Path, metavar="DIR", help="the same command continues in it"
    )
    add("overrides", nargs="*", metavar="key=value", help="config settings for every row")
    add_import_argument(parser)
    add_trust_argument(parser)


def run(args: argparse.Namespace) -> None:
    from ..analysis.comparison import Comparison
    from ..analysis.comparison_table import compare
    from ..outputs import owning

    import_all(args.imports)
    with owning(args.output):
        comparison = Comparison(args.config_file, args.overrides, args.output, args.trust)
        table = compare(comparison, args.methods, args.seeds)
    print(f"\n{table}\n\nThe table and the plot are in {args.output}")
