import numpy as np
import pytest
from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.data.datasets import register_coco_instances
from detectron2.structures import BoxMode

from iou_d2.config import load_config
from iou_d2.data.formats.coco import read_coco
from iou_d2.evaluation.scoring import score
from iou_d2.lazy import build
from tests.support.annotations import perfect


def test_registered_data_sets(shapes):
    clean = read_coco(shapes / "val.json", shapes)
    register_coco_instances("shapes_coco", {}, str(shapes / "val.json"), str(shapes))
    records = [
        {
            "file_name": record["file_name"],
            "annotations": [
                {
                    "bbox": np.array(
                        BoxMode.convert(x["bbox"], BoxMode.XYWH_ABS, BoxMode.XYXY_ABS)
                    ),
                    "bbox_mode": BoxMode.XYXY_ABS,
                    "category_id": x["category_id"],
                }
                for x in record["annotations"]
            ],
        }
        for record in clean.records
    ]
    DatasetCatalog.register("shapes_own", lambda: records)
    MetadataCatalog.get("shapes_own").thing_classes = ["ellipse", "rectangle", "triangle"]
    names = [
        "dataloader.train.dataset.names=[shapes_coco,shapes_own]",
        "dataloader.test.dataset.names=shapes_own",
    ]
    cfg = load_config("small/faster_rcnn_R_18_FPN.py", overrides=names)
    assert len(build(cfg, "dataloader.train.dataset")) == 2 * len(clean.records)
    assert score(build(cfg, "dataloader.test.dataset"), perfect(clean)).summary()[
        "AP"
    ] == pytest.approx(100)
