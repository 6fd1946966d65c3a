"""Annotations and results to test with."""

from iou_d2.data.dataset import Dataset


def perfect(dataset):
    return [[x | {"score": 1.0} for x in record["annotations"]] for record in dataset.records]


def corners(box):
    return [box[0], box[1], box[0] + box[2], box[1] + box[3]]


def dataset_of(boxes, count=1, side=1000):
    """`boxes` are (class, x, y, width, height)."""
    objects = [
        {"bbox": list(x[1:]), "category_id": x[0], "iscrowd": 0, "area": x[3] * x[4], "id": k + 1}
        for k, x in enumerate(boxes)
    ]
    record = {"file_name": "a.png", "height": side, "width": side, "annotations": objects}
    records = [record | {"image_id": k} for k in range(count)]
    return Dataset(
        records=records, categories=[{"id": k, "name": "ab"[k]} for k in (0, 1)], source=""
    )
