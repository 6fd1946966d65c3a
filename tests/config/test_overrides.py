import pytest
from omegaconf import OmegaConf

from iou_d2.config import load_config, save_config

SMALL = "small/faster_rcnn_R_18_FPN.py"


@pytest.mark.parametrize(
    ("override", "value"),
    [
        ("train.output_dir=a b/c=d,(é) ${x}", "a b/c=d,(é) ${x}"),
        ("train.output_dir=2027", "2027"),
        ("data.image_root=C:\\data\\images", "C:\\data\\images"),
        ("data.val_json='a b.json'", "a b.json"),
        ("optimizer.lr=1e-3", 0.001),
        ("train.amp.enabled=true", True),
        ("model.roi_heads.refiner=None", None),
        ("model.roi_heads.box_in_features=[p2,p3]", ["p2", "p3"]),
        ("model.proposal_generator.pre_nms_topk=(1,2)", [1, 2]),
        ("dataloader.test.mapper.augmentations[0].max_size=99", 99),
        # Arguments that the config leaves at their defaults, the second a base class's.
        ("model.roi_heads.box_predictor.smooth_l1_beta=0.5", 0.5),
        ("model.roi_heads.proposal_append_gt=False", False),
    ],
)
def test_override_values_survive_saving(tmp_path, override, value):
    key, cfg = override.partition("=")[0], load_config(SMALL, "refine", [override])
    assert OmegaConf.select(cfg, key, default="missing") == value
    if key != "train.output_dir":
        save_config(cfg, tmp_path / "config.yaml")
        assert (
            OmegaConf.select(load_config(tmp_path / "config.yaml"), key, default="missing") == value
        )
