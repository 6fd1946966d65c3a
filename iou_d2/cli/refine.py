"""Tightens the boxes in COCO results, or in COCO, YOLO or VOC labels."""

import argparse
from pathlib import Path

from .console import raise_for_left_out
from .run_arguments import add_run_arguments, run_options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run_arguments(parser)
    add = parser.add_argument
    add(
        "boxes",
        type=Path,
        metavar="BOXES",
        help="a JSON file, or a folder of YOLO text or VOC files",
    )
    add("--image-root", type=Path, metavar="DIR", help="default: where BOXES is")
    add(
        "--output",
        required=True,
        type=Path,
        metavar="OUT",
        help="a file for JSON, and otherwise a folder",
    )
    add(
        "--annotations",
        type=Path,
        metavar="LABELS",
        help="the labels that results' ids refer to, and that AP before and after is measured on",
    )
    add(
        "--rescore",
        action="store_true",
        help="weigh scores by the predicted IoU, and remove duplicates",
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
    from ..commands.refine import Refinement
    from ..data.box_files import BoxFile, open_labels, truth_for
    from ..inference.refiner import Refiner

    refiner = Refiner(args.run_dir, **run_options(args))
    labels = open_labels(args.annotations, args.image_root) if args.annotations else []
    known = [Path(x) for key in ("train_json", "val_json") if (x := refiner.cfg.data[key])]
    classes = refiner.categories if refiner.has_ids else []
    boxes = BoxFile(open_labels(args.boxes, args.image_root), labels, classes, known)
    job = Refinement(boxes, args.output, [args.boxes, *filter(None, [args.annotations]), *known])
    failures = job.run(refiner, truth_for(boxes, labels), args.rescore, args.list)
    raise_for_left_out(failures, len(boxes.by_image))
