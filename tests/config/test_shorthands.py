from iou_d2.config import load_config
from tests.support import runs


def test_epochs_and_image_size(train, tmp_path):
    batch = "dataloader.train.total_batch_size=8"
    assert train(tmp_path, "train.epochs=0.75", "train.image_size=48", batch) == 0
    cfg = load_config(tmp_path / "config.yaml")
    assert runs.history(tmp_path)[0]["iteration"] + 1 == cfg.train.max_iter == 0.75 * 64 / 8
    assert cfg.dataloader.test.mapper.augmentations[0].short_edge_length in (48, [48, 48])
    assert cfg.dataloader.train.mapper.augmentations[0].short_edge_length == [48, 48]


def test_overrides_apply_to_the_backbone_that_is_named_wherever_they_stand():
    words = ["model.backbone.bottom_up.init_checkpoint=a.pth", "train.backbone=convnext_pico"]
    for config in ("auto.py", "small/faster_rcnn_R_18_FPN.py"):
        backbone = load_config(config, "", words).model.backbone.bottom_up
        assert (backbone.name, backbone.init_checkpoint) == ("convnext_pico", "a.pth")
