"""Finds a data set's loose boxes, wrong classes and missing objects."""

import argparse

from ..errors import UserError
from .console import raise_for_left_out
from .label_arguments import add_data_set_arguments, reading_settings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_data_set_arguments(parser)
    add = parser.add_argument
    add(
        "--config-file",
        default="audit.py",
        metavar="FILE",
        help="the models to train; box_refiner.py is faster, but finds no missing objects",
    )
    add(
        "--flag-above",
        type=float,
        default=0.2,
        metavar="X",
        help="the looseness from which a poorly supported box is corrected (default: 0.2)",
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
        failures = audit(
            parts,
            args.output,
            args.config_file,
            overrides,
            flag_above=args.flag_above,
            shown=args.show,
        )
    raise_for_left_out(failures, sum(len(part.content["images"]) for part in parts))
