"""Detects objects in images, videos and folders, and writes COCO results."""

import argparse
from pathlib import Path

from .console import raise_for_left_out
from .run_arguments import add_run_arguments, add_threshold_argument, run_options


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
        help="the least score drawn (default: --score-thresh, or 0.5)",
    )


def run(args: argparse.Namespace) -> None:
    from ..commands.predict import Prediction, find_inputs
    from ..inference.predictor import Predictor
    from ..outputs import owning

    paths = find_inputs(args.images)
    predictor = Predictor(args.run_dir, score_thresh=args.score_thresh, **run_options(args))
    drawn = next(x for x in (args.picture_thresh, args.score_thresh, 0.5) if x is not None)
    with owning(args.output):
        job = Prediction(predictor, paths, args.output, drawn if args.pictures else None, args.yolo)
        raise_for_left_out(job.run(), len(paths))
