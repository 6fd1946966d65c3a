from itertools import islice

import cv2
import numpy as np
import pytest
from detectron2.data import transforms as T
from detectron2.structures import BoxMode

from iou_d2.data import ImageMapper, Mosaic, RandomSymmetry, Symmetries, TrainLoader

# A class says on which side of an object its red half is: right, top, left or bottom.
COMPASS = Symmetries(
    mirror=[[0, 2], [2, 0]],
    upside_down=[[1, 3], [3, 1]],
    quarter_turn=[[0, 1], [1, 2], [2, 3], [3, 0]],
)


@pytest.mark.parametrize("mosaic", [None, Mosaic(size=128, random_crop_prob=0)])
def test_boxes_and_classes_follow_the_pixels(tmp_path, mosaic):
    image = np.zeros((60, 90, 3), np.uint8)
    image[8:28, 12:42, 1], image[8:28, 27:42, 2] = 255, 255
    cv2.imwrite(name := str(tmp_path / "a.png"), image)
    box = {"bbox": [12, 8, 30, 20], "bbox_mode": BoxMode.XYWH_ABS, "category_id": 0}
    steps = [T.ResizeShortestEdge(60), RandomSymmetry(COMPASS)]
    loader = TrainLoader(
        dataset=[{"file_name": name, "height": 60, "width": 90, "annotations": [box]}],
        mapper=ImageMapper(True, augmentations=steps, image_format="RGB", mosaic=mosaic),
        total_batch_size=1,
    )
    seen = set()
    for (sample,) in islice(loader, 40):
        objects = sample["instances"]
        for box, label in zip(objects.gt_boxes.tensor.int(), objects.gt_classes, strict=True):
            red, green, _ = sample["image"][:, box[1] : box[3], box[0] : box[2]]
            assert (green == 255).all()
            assert ([red[:, -1], red[0], red[:, 0], red[-1]][label] == 255).all()
            seen.add(int(label))
    assert seen == {0, 1, 2, 3}
