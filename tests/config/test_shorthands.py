from iou_d2.config import load_config
from tests.support import runs


def test_epochs_and_image_size(train, tmp_path):
    batch = "dataloader.train.total_batch_size=8"
    assert train(tmp_path, "train.epochs=0.75", "train.image_size=48", batch) == 0
    cfg = load_config(tmp_path / "config.yaml")
    assert runs.history(tmp_path)[0]["iteration"] + 1 == cfg.train.max_iter == 0.75 * 64 / 8
    assert cfg.dataloader.test.mapper.augmentations[0].short_edge_length in (48, [48, 48])
    assert cfg.dataloader.train.mapper.augmentations[0].short_edge_length == [48, 48]
