"""Detects objects in images, videos and folders, and writes COCO results."""

import argparse
from pathlib import Path

from .run_arguments import add_run_arguments, add_threshold_argument, run_options

_PICTURE_THRESH = 0.5  # more likely right than wrong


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
        help=f"the least score drawn (default: --score-thresh, or {_PICTURE_THRESH})",
    )


def run(args: argparse.Namespace) -> None:
    from ..commands.predict import find_sources, predict
    from ..inference.predictor import Predictor
    from ..outputs import owning

    sources = find_sources(args.images)
    predictor = Predictor(args.run_dir, score_thresh=args.score_thresh, **run_options(args))
    picture_thresh = None
    if args.pictures:
        choices = args.picture_thresh, args.score_thresh, _PICTURE_THRESH
        picture_thresh = next(choice for choice in choices if choice is not None)
    with owning(args.output):
        predict(predictor, sources, args.output, picture_thresh, args.yolo)
