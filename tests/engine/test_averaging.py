import torch
from torch.testing import assert_close

from tests.support import runs


def test_the_saved_weights_are_the_moving_average(train, tmp_path):
    every = ["train.checkpointer.period=1", "train.checkpointer.max_to_keep=9", "data.val_json="]
    assert (
        train(tmp_path / "plain", *every) == train(tmp_path / "ema", *every, "train.ema=0.2") == 0
    )
    name, files = "roi_heads.box_head.fc1.weight", sorted((tmp_path / "plain").glob("model_0*"))
    steps = [runs.weights(x.parent, x.name)[name] for x in files[1:3]]
    mean = runs.weights(tmp_path / "ema", files[0].name)[name]
    for done, weight in enumerate([*steps, runs.weights(tmp_path / "plain")[name]], 2):
        mean = weight.lerp(mean, min(0.2, done / (done + 10)))
    assert_close(runs.weights(tmp_path / "ema")[name], mean)
    assert not torch.allclose(mean, weight)
