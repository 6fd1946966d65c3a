"""Writes a run as one ONNX file, which needs neither PyTorch nor this package."""

import argparse
import logging
from pathlib import Path

from ..errors import UserError
from .run_arguments import add_run_arguments, add_threshold_argument, run_options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run_arguments(parser)
    add = parser.add_argument
    add("--output", required=True, type=Path, metavar="FILE.onnx")
    add_threshold_argument(parser)
    add("--int8", action="store_true", help="quantise, with ranges measured on the run's images")
    add(
        "--images",
        type=Path,
        metavar="DIR",
        help="to check and calibrate on, in place of the run's",
    )


def run(args: argparse.Namespace) -> None:
    from ..data.images import find_files, is_image
    from ..inference import open_run
    from ..inference.refiner import ArrayInterface
    from ..outputs import Outputs

    try:
        from ..export.exporting import export
    except ModuleNotFoundError as error:
        raise UserError(
            f"export needs onnx, onnxscript and onnxruntime, and {error.name} is missing"
        ) from error

    outputs = Outputs(args.output.parent, "export")
    outputs.claim(args.output)
    files = list(filter(is_image, find_files([args.images]))) if args.images else []
    if args.images and not files:
        raise UserError(f"there are no images in {args.images}")
    args.set = [*args.set, "train.device=cpu", "train.amp.inference=False", "train.compile=False"]
    options = run_options(args)
    run = ArrayInterface(
        open_run(args.run_dir, accelerate=False, score_thresh=args.score_thresh, **options)
    )
    outputs.write(args.output, export(run, files, args.int8))
    logging.getLogger(__name__).info(f"Wrote {args.output}")
