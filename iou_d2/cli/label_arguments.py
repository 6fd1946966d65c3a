"""How commands are told to read labels: by the keys of `data` that `train` has."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any

_KEYS = ("data.format=", "data.image_root=", "data.exclude=", "data.min_score=")


def add_label_arguments(parser: argparse.ArgumentParser, other_settings: str) -> None:
    add = parser.add_argument
    add("--image-root", type=Path, metavar="DIR", help="default: where the labels are")
    add("--format", default="", help="the same as data.format, for a folder that holds several")
    add(
        "overrides",
        nargs="*",
        metavar="key=value",
        help=f"data.format, data.exclude and data.min_score as for train, and {other_settings}",
    )


def add_data_set_arguments(parser: argparse.ArgumentParser) -> None:
    """For a command that trains on a data set in order to correct it."""
    add = parser.add_argument
    add("data", type=Path, metavar="DATA", help="an exported folder, a COCO file or a data.yaml")
    add("--output", required=True, type=Path, metavar="DIR")
    add_label_arguments(parser, "settings of the training, such as train.max_iter=2000")
    add(
        "--show",
        type=int,
        default=60,
        choices=range(1, 1001),
        metavar="N",
        help="boxes in each part of the page (default: 60)",
    )


def reading_settings(args: argparse.Namespace, overrides: Sequence[str]) -> tuple[Any, list[str]]:
    """The `data` section for reading the labels, and the overrides that are about the model."""
    from ..config import load_config
    from ..lazy import plain

    for_reading = [override for override in overrides if override.startswith(_KEYS)]
    data = plain(load_config("box_refiner.py", "", for_reading).data)
    data["format"] = args.format or data["format"]
    data["image_root"] = args.image_root or data["image_root"]
    return data, [override for override in overrides if override not in for_reading]
