"""The arguments of the commands that use a trained run."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ..engine.predictor import Predictor


def add_run_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("run_dir", type=Path, metavar="RUN_DIR", help="the folder that training wrote")
    add("--checkpoint", metavar="NAME", help="a file in RUN_DIR (default: model_final.pth)")
    add("--methods", default="", help="further methods that need no training, such as soft_nms")
    add(
        "--set",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="a config override; may be repeated",
    )


def open_run(args: argparse.Namespace) -> "Predictor":
    from ..engine.predictor import Predictor

    return Predictor(
        args.run_dir, checkpoint=args.checkpoint, methods=args.methods, overrides=args.set
    )
