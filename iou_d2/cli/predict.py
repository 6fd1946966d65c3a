"""Detects objects in images and videos, and writes results, measurements or labels."""

import argparse
import math
from pathlib import Path

from ..errors import UserError
from .run_arguments import (
    add_promise_arguments,
    add_run_arguments,
    add_threshold_argument,
    promise_of,
    run_options,
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run_arguments(parser)
    add = parser.add_argument
    add("images", nargs="+", type=Path, metavar="IMAGES", help="files, or folders to search")
    add("--output", required=True, type=Path, metavar="DIR")
    add_threshold_argument(parser)
    add("--yolo", action="store_true", help="also write YOLO text, into DIR/labels")
    add("--pictures", action="store_true", help="also draw the detections, into DIR/pictures")
    add(
        "--picture-thresh",
        type=float,
        metavar="X",
        help="the least score drawn, measured or reviewed (default: --score-thresh, or 0.5)",
    )
    add("--measure", action="store_true", help="also write each mask's size, to a CSV file")
    add("--pixel-size", type=float, metavar="X", help="a pixel's side, in --unit")
    add("--unit", metavar="NAME", help="such as mm")
    add(
        "--labels",
        choices=["coco", "yolo", "voc", "labelme"],
        help="also write labels, into DIR/accepted and DIR/review",
    )
    add_promise_arguments(parser)


def run(args: argparse.Namespace) -> None:
    from ..commands.predict import Unit, Wanted, find_sources, predict
    from ..inference.predictor import Predictor
    from ..outputs import owning

    has_unit = args.pixel_size is not None or args.unit
    if has_unit and not (args.unit and 0 < (args.pixel_size or 0) < math.inf):
        raise UserError("--pixel-size must be positive, and it and --unit need each other")
    unit = Unit(args.unit, args.pixel_size) if has_unit else Unit()
    wanted = Wanted(
        shown_thresh=args.score_thresh if args.picture_thresh is None else args.picture_thresh,
        pictures=args.pictures,
        yolo=args.yolo,
        measurements=unit if args.measure or has_unit else None,
        labels=args.labels,
        promise=promise_of(args),
    )
    sources = find_sources(args.images)
    predictor = Predictor(args.run_dir, score_thresh=args.score_thresh, **run_options(args))
    with owning(args.output):
        predict(predictor, sources, args.output, wanted)
