"""Reading and checking an export, beside Detectron2's readers, which open no image."""

import contextlib
import io
import logging
import tempfile
import time
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path

import numpy as np
from detectron2.data.datasets import load_coco_json, load_voc_instances

from iou_d2.data.formats import find_labels
from iou_d2.data.images import encode_image
from iou_d2.files import write_json

from .harness import peak_memory, show

_BOXES = 7
_XML = (
    "<annotation><size><width>64</width><height>64</height></size>"
    + _BOXES
    * (
        "<object><name>a</name><bndbox><xmin>8</xmin><ymin>8</ymin><xmax>24</xmax><ymax>24</ymax>"
        "</bndbox></object>"
    )
    + "</annotation>"
)


def _export(folder: Path, count: int) -> None:
    """All three forms at once."""
    for name in ("JPEGImages", "Annotations", "labels", "ImageSets/Main"):
        (folder / name).mkdir(parents=True)
    picture = encode_image(np.zeros((64, 64, 3), np.uint8))
    for k in range(count):
        (folder / f"JPEGImages/{k}.jpg").write_bytes(picture)
        (folder / f"Annotations/{k}.xml").write_text(_XML)
        (folder / f"labels/{k}.txt").write_text("0 0.25 0.25 0.25 0.25\n" * _BOXES)
    (folder / "ImageSets/Main/train.txt").write_text("\n".join(map(str, range(count))))
    box = {"category_id": 1, "bbox": [8, 8, 16, 16]}
    size = {"width": 64, "height": 64}
    content = {
        "images": [{"id": k, "file_name": f"JPEGImages/{k}.jpg"} | size for k in range(count)],
        "annotations": [box | {"id": k, "image_id": k // _BOXES} for k in range(_BOXES * count)],
        "categories": [{"id": 1, "name": "a"}],
    }
    write_json(folder / "train.json", content)


def _cost(read: Callable[[], object]) -> list[float]:
    start = time.perf_counter()
    with contextlib.redirect_stdout(io.StringIO()):
        memory = peak_memory(read)
    return [time.perf_counter() - start, round(memory)]


def _rows(folder: Path, count: int) -> list[list[object]]:
    _export(folder, count)
    peers = {
        "coco": lambda: load_coco_json(str(folder / "train.json"), str(folder)),
        "yolo": None,
        "voc": lambda: load_voc_instances(str(folder), "train", ["a"]),
    }
    return [
        [
            form,
            count,
            peer and _cost(peer)[0],
            *_cost(
                lambda form=form: [part.checked() for part in find_labels(folder, {"format": form})]
            ),
        ]
        for form, peer in peers.items()
    ]


def run(_: Namespace) -> None:
    logging.disable()
    np.str = str  # which Detectron2 0.6's VOC reader still uses
    rows = []
    for count in (500, 20000):
        with tempfile.TemporaryDirectory() as folder:
            rows += _rows(Path(folder), count)
    show("Reading an export", ["form", "images", "Detectron2 s", "ours s", "our MiB"], rows)
