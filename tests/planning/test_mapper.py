import pytest

from iou_d2.config import load_config
from iou_d2.engine.setup import set_up_training
from iou_d2.lazy import build
from tests.support import runs


def with_keypoints(content, names):
    for category in content["categories"]:
        category["keypoints"] = names
    for annotation in content["annotations"]:
        x, y, width, _ = annotation["bbox"]
        annotation["keypoints"] = [x, y, 2, x + width / 2, y, 1, x + width, y, 2]
    return content


@pytest.mark.parametrize(
    "names",
    [
        ["left_eye", "nose", "right_eye"],
        ["l_eye", "nose", "r_eye"],
        ["LEar", "lip", "REar"],
        ["earL", "ring", "earR"],
        ["head", "back", "tail"],  # no pairs, and so no flips
    ],
)
def test_keypoints_keep_their_sides(shapes, content, tmp_path, names):
    settings = [
        f"data.train_json={runs.write(tmp_path / 'a.json', with_keypoints(content, names))}",
        f"data.image_root={shapes}",
        "train.init_checkpoint=",
        "dataloader.train.mapper.augmentations.1.prob=1.0",
        "dataloader.train.num_workers=0",
    ]
    cfg = load_config("keypoint_rcnn_R_50_FPN_1x.py", overrides=settings)
    set_up_training(cfg)
    assert cfg.model.roi_heads.keypoint_head.num_keypoints == 3
    for inputs in next(iter(build(cfg, "dataloader.train"))):
        assert (inputs["instances"].gt_keypoints.tensor[..., 0].diff() > 0).all()
