"""Small exports of labelling tools, written file by file."""

import json
import re
import shlex
import zlib

import cv2
import numpy as np

from iou_d2.config import load_config
from iou_d2.data.sources import read_splits
from iou_d2.lazy import plain

DATA = plain(load_config("box_refiner.py").data)
WIDTH, HEIGHT = 80, 40
# One box, in pixels and as a YOLO line.
BOX, LINE = [10, 10, 20, 10], "0 0.25 0.375 0.25 0.25"


def pixels(seed, size=(WIDTH, HEIGHT), cells=(8, 8)):
    rng = np.random.default_rng(zlib.crc32(str(seed).encode()))
    return cv2.resize(rng.integers(256, size=(*cells, 3), dtype=np.uint8), size)


def write(root, files):
    """By name: text, bytes, JSON, an image's pixels, or None for a picture like no other."""
    for name, content in files.items():
        path = root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if content is None or isinstance(content, np.ndarray):
            image = pixels(name) if content is None else content
            content = cv2.imencode(path.suffix.lower(), image)[1].tobytes()
        elif isinstance(content, dict | list):
            content = json.dumps(content)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    return root


def yolo(*images, text=LINE):
    """Images with their label files, where Ultralytics looks for them."""
    labels = {name.replace("images/", "labels/").rpartition(".")[0] + ".txt" for name in images}
    return dict.fromkeys(images) | dict.fromkeys(labels, text)


def voc(name="cat", more=""):
    box = "<xmin>10</xmin><ymin>10</ymin><xmax>30</xmax><ymax>20</ymax>"
    item = f"<object><name>{name}</name><bndbox>{box}</bndbox></object>"
    return f"<annotation>{more}{item}</annotation>"


def shape(kind="rectangle", points=((10, 10), (30, 20)), label="cat", **more):
    return {"label": label, "points": points, "group_id": None, "shape_type": kind} | more


def labelme(image, *shapes, **more):
    size = {"imageHeight": HEIGHT, "imageWidth": WIDTH}
    return {"shapes": shapes or [shape()], "imagePath": image, "imageData": None} | size | more


def coco(*names, label="cat", **fields):
    numbers = range(1, len(names) + 1)
    return {
        "images": [{"id": k, "file_name": names[k - 1]} for k in numbers],
        "annotations": [{"image_id": k, "category_id": 1, "bbox": BOX} | fields for k in numbers],
        "categories": [{"id": 1, "name": label}],
    }


def read(path, earlier=None, **settings):
    return read_splits(DATA | {"path": str(path), **settings}, {"train": "", "val": ""}, earlier)


def objects(root, *datasets):
    """By each image's path under `root`, the class and box of its objects."""
    return {
        record["file_name"].removeprefix(f"{root}/"): [
            (dataset.categories[x["category_id"]]["name"], [round(v, 3) for v in x["bbox"]])
            for x in record["annotations"]
        ]
        for dataset in filter(None, datasets)
        for record in dataset.records
    }


def everything(root, path="", **settings):
    splits = read(root / path, **settings)
    return objects(root, splits.train, splits.val)


def sides(root, path="", **settings):
    """The training and the validation images of an export that gives its split."""
    splits = read(root / path, **settings)
    assert splits.drawn is None
    return [sorted(objects(root, dataset)) for dataset in (splits.train, splits.val)]


def advice(message):
    """The first `data.key=value` in a message, as a shell would pass it on."""
    return shlex.split(re.search(r"data\.\w+=('[^']*'|[\w.]+)", str(message))[0])[0]


def following(message):
    """The setting that a message advises, for :func:`read`."""
    override = advice(message)
    key = override.partition("=")[0].removeprefix("data.")
    return {key: plain(load_config("box_refiner.py", "", [override]).data)[key]}
