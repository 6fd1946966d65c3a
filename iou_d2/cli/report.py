"""Writes an HTML page on how well a run localises, and why."""

import argparse
from pathlib import Path

from ..errors import UserError
from .run_arguments import add_run_arguments, run_options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run_arguments(parser)
    add = parser.add_argument
    add("--output", type=Path, metavar="FILE.html", help="default: RUN_DIR/report.html")
    add(
        "--max-images",
        type=int,
        default=500,
        help="a random sample of the validation images (default: 500)",
    )
    add("--papers", action="store_true", help="add the figures of the four papers")


def run(args: argparse.Namespace) -> None:
    from ..analysis.report import write_report
    from ..inference import open_run

    output = args.output or args.run_dir / "report.html"
    if output.suffix != ".html" or args.max_images < 1:
        raise UserError("--output must end in .html, and --max-images be at least 1")
    write_report(open_run(args.run_dir, **run_options(args)), output, args.max_images, args.papers)
