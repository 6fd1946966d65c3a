"""Tightens the boxes in a COCO results or annotation file."""

import argparse
from pathlib import Path

from ..errors import UserError
from .run_arguments import add_run_arguments, open_run


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run_arguments(parser)
    add = parser.add_argument
    add("boxes", type=Path, metavar="BOXES.json")
    add("--image-root", required=True, type=Path, metavar="DIR")
    add("--output", required=True, type=Path, metavar="OUT.json")
    add(
        "--annotations",
        type=Path,
        metavar="FILE",
        help="for results: the COCO file that their ids refer to",
    )
    add(
        "--list",
        type=int,
        default=12,
        choices=range(201),
        metavar="N",
        help="how many of the loosest boxes to show, up to 200 (default: 12)",
    )


def run(args: argparse.Namespace) -> None:
    from ..data.box_files import read_boxes
    from ..engine.refining import companions, refine_file

    inputs = [x for x in (args.boxes, args.annotations) if x and x.exists()]
    for output in filter(Path.exists, (args.output, *companions(args.output))):
        if output.is_dir() or any(map(output.samefile, inputs)):
            raise UserError(f"{output} is an input or a folder. Choose another --output.")
    predictor = open_run(args)
    known = [Path(predictor.cfg.data[key]) for key in ("train_json", "val_json")]
    boxes = read_boxes(args.boxes, args.image_root, predictor.categories, args.annotations, known)
    refine_file(predictor, boxes, args.output, args.list)
