"""The arguments of the commands that use a trained run."""

import argparse
from pathlib import Path
from typing import Any

from .console import import_all

_PROMISE = {
    "precision": "the share of them that must be right (default: 0.95)",
    "iou": "the IoU from which a box of the right class is right (default: 0.8)",
    "confidence": "how sure that must be, or 0 for a best guess (default: 0.9)",
}


def add_import_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--import",
        dest="imports",
        action="append",
        default=[],
        metavar="MODULE",
        help="a module or .py file that registers parts, data sets or methods; may be repeated",
    )


def add_trust_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--trust", action="store_true", help="let a run's config.yaml run any code that it names"
    )


def add_run_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("run_dir", type=Path, metavar="RUN_DIR", help="the folder that training wrote")
    add("--checkpoint", metavar="NAME", help="a file in RUN_DIR (default: model_final.pth)")
    add("--methods", default="", help="further methods that need no training, such as soft_nms")
    add(
        "--classes",
        metavar="A,B,...",
        help="for a checkpoint of Detectron2's: its classes in order",
    )
    add(
        "--set",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="a config override; may be repeated",
    )
    add(
        "--same-pixel-size",
        action="store_true",
        help="objects have as many pixels as in training, however large the image is",
    )
    add_import_argument(parser)
    add_trust_argument(parser)


def add_threshold_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--score-thresh", type=float, metavar="X", help="the least score kept (default: the run's)"
    )


def add_promise_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("which boxes to accept").add_argument
    for name, meaning in _PROMISE.items():
        add(f"--{name}", type=float, metavar="X", help=meaning)


def promise_of(args: argparse.Namespace) -> Any:
    """None if no part of one was typed."""
    from ..calibration import Promise

    typed = {name: value for name in _PROMISE if (value := getattr(args, name)) is not None}
    return Promise(**typed) if typed else None


def run_options(args: argparse.Namespace) -> dict[str, Any]:
    """The keyword arguments of `open_run`."""
    import_all(args.imports)
    classes = args.classes and [name.strip() for name in args.classes.split(",")]
    return {
        "checkpoint": args.checkpoint,
        "methods": args.methods,
        "overrides": args.set,
        "classes": classes,
        "trust": args.trust,
        "same_pixel_size": args.same_pixel_size,
    }
