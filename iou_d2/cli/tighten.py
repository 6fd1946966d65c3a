"""Tightens all the boxes of a data set that was labelled loosely."""

import argparse
from pathlib import Path

from .console import raise_for_left_out
from .label_arguments import add_data_set_arguments, reading_settings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_data_set_arguments(parser)
    add = parser.add_argument
    add("--clean", type=Path, metavar="DATA", help="a few tight labels of the same classes")
    add("--anyway", action="store_true", help="also move labels that seem tight already")


def run(args: argparse.Namespace) -> None:
    from ..commands.own_models import as_one_set
    from ..commands.tighten import tighten
    from ..data.formats import find_labels
    from ..outputs import owning

    data, overrides = reading_settings(args, args.overrides)
    parts = find_labels(args.data, data)
    clean = args.clean and as_one_set(find_labels(args.clean, {"image_root": data["image_root"]}))
    with owning(args.output):
        failures = tighten(
            parts, args.output, overrides, clean=clean, anyway=args.anyway, shown=args.show
        )
    raise_for_left_out(failures, sum(len(part.content["images"]) for part in parts))
