"""Tightens the boxes in COCO results, or in COCO, YOLO, VOC or LabelMe labels."""

import argparse
from pathlib import Path

from .console import raise_for_left_out
from .label_arguments import add_label_arguments, reading_settings
from .run_arguments import add_run_arguments, run_options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run_arguments(parser)
    add = parser.add_argument
    add(
        "boxes",
        type=Path,
        metavar="BOXES",
        help="a COCO file, a data.yaml, or a folder of labels",
    )
    add_label_arguments(parser, "the run's own settings")
    add(
        "--output",
        required=True,
        type=Path,
        metavar="OUT",
        help="a file for one COCO file, and otherwise a folder",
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
    from ..data.box_files import BoxFile, truth_for
    from ..data.formats import find_labels
    from ..inference.refiner import Refiner

    data, args.set = reading_settings(args, [*args.set, *args.overrides])
    refiner = Refiner(args.run_dir, **run_options(args))
    labels = find_labels(args.annotations, data) if args.annotations else []
    known = [Path(path) for key in ("train_json", "val_json") if (path := refiner.cfg.data[key])]
    classes = refiner.categories if refiner.has_ids else []
    boxes = BoxFile(find_labels(args.boxes, data), labels, classes, known)
    job = Refinement(boxes, args.output, [args.boxes, *filter(None, [args.annotations]), *known])
    failures = job.run(refiner, truth_for(boxes, labels), args.rescore, args.list)
    raise_for_left_out(failures, len(boxes.images))
