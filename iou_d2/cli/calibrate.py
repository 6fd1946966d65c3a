"""Calibrates a run's predicted IoU on held-out images, and says what it can promise."""

import argparse

from .run_arguments import add_promise_arguments, add_run_arguments, promise_of, run_options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run_arguments(parser)
    add_promise_arguments(parser)


def run(args: argparse.Namespace) -> None:
    from ..calibration import Promise
    from ..commands.calibrate import calibrate_run
    from ..inference import open_run

    promise = promise_of(args) or Promise()
    calibrate_run(open_run(args.run_dir, calibrated=False, **run_options(args)), promise)
