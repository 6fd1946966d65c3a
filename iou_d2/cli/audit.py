"""Finds the loose boxes in a data set, and writes a page of them and a corrected copy."""

import argparse
from pathlib import Path

from ..errors import UserError
from .console import raise_for_left_out


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("data", type=Path, metavar="DATA", help="an exported folder, a COCO file or a data.yaml")
    add("--output", required=True, type=Path, metavar="DIR")
    add("--image-root", type=Path, metavar="DIR", help="default: where DATA is")
    add("--format", default="", choices=["coco", "yolo", "voc"], help="if DATA holds several")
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
    add(
        "overrides",
        nargs="*",
        metavar="key=value",
        help="settings of box_refiner.py, such as train.max_iter=3000",
    )


def run(args: argparse.Namespace) -> None:
    from ..commands.audit import audit
    from ..data.box_files import open_labels
    from ..outputs import owning

    if not 0 < args.flag_above <= 1:
        raise UserError(f"--flag-above must be above 0 and at most 1, not {args.flag_above}")
    parts = open_labels(args.data, args.image_root, args.format)
    with owning(args.output):
        failures = audit(
            parts, args.output, args.overrides, flag_above=args.flag_above, shown=args.show
        )
    raise_for_left_out(failures, sum(len(x.content["images"]) for x in parts))
