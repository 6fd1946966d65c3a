"""Trains the default recipe on generated images, and shows its boxes getting tighter."""

import argparse
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--output", type=Path, default=Path("output/demo"), metavar="DIR")
    parser.add_argument("--steps", type=int, default=250, help="training steps (default: 250)")
    parser.add_argument("--images", type=int, default=800, help="training images (default: 800)")
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="as for train")


def run(args: argparse.Namespace) -> None:
    from ..commands.demo import run_demo

    run_demo(args.output, args.steps, args.images, args.overrides)
