"""Detects objects in image files and folders, and writes COCO results."""

import argparse
from pathlib import Path

from ..errors import UserError, listing
from .run_arguments import add_run_arguments, open_run


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run_arguments(parser)
    add = parser.add_argument
    add("images", nargs="+", type=Path, metavar="IMAGES", help="files, or folders to search")
    add("--output", required=True, type=Path, metavar="DIR")
    add("--pictures", action="store_true", help="also draw the detections, into DIR/pictures")
    add("--picture-thresh", type=float, default=0.5, help="the least score drawn (default: 0.5)")


def run(args: argparse.Namespace) -> None:
    from ..data.images import find_images
    from ..engine.predicting import predict_files
    from ..engine.run_folder import RunFolder

    if RunFolder(args.output).holds_a_run():
        raise UserError(
            f"{args.output} holds a run, whose results would be lost. Choose another --output."
        )
    own_pictures = (args.output / "pictures").absolute()
    paths = [x for x in find_images(args.images) if own_pictures not in x.absolute().parents]
    if not paths:
        raise UserError(f"there are no images in {', '.join(map(str, args.images))}")
    thresh = args.picture_thresh if args.pictures else None
    if failures := predict_files(open_run(args), paths, args.output, thresh):
        causes = listing(failures, limit=len(failures))
        raise UserError(f"{len(failures)} of {len(paths)} images were left out:{causes}")
