"""Finds the loose boxes in a data set, and writes a page of them and a corrected copy."""

import argparse
from pathlib import Path

from ..errors import UserError
from .console import raise_for_left_out
from .label_arguments import add_label_arguments, reading_settings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("data", type=Path, metavar="DATA", help="an exported folder, a COCO file or a data.yaml")
    add("--output", required=True, type=Path, metavar="DIR")
    add_label_arguments(parser, "settings of box_refiner.py, such as train.max_iter=3000")
    add(
        "--flag-above",
        type=float,
        default=0.2,
        metavar="X",
        help="the looseness from which a poorly supported box is corrected (default: 0.2)",
    )
    add(
        "--show",
        type=int,
        default=60,
        choices=range(1, 1001),
        metavar="N",
        help="boxes on the page (default: 60)",
    )


def run(args: argparse.Namespace) -> None:
    from ..commands.audit import audit
    from ..data.formats import find_labels
    from ..outputs import owning

    if not 0 < args.flag_above <= 1:
        raise UserError(f"--flag-above must be above 0 and at most 1, not {args.flag_above}")
    data, overrides = reading_settings(args, args.overrides)
    parts = find_labels(args.data, data)
    with owning(args.output):
        failures = audit(parts, args.output, overrides, flag_above=args.flag_above, shown=args.show)
    raise_for_left_out(failures, sum(len(part.content["images"]) for part in parts))
