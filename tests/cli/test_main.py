import pytest

from iou_d2.cli.main import main
from iou_d2.methods import METHODS
from tests.support import runs


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["train.max_itr=5"], "Did you mean train.max_iter?"),
        (["trian.max_iter=5"], "Did you mean train.max_iter?"),
        (["model.roi_heads.refiner.steps=3"], "add its method"),
        (["train.max_iter=many"], "takes a whole number"),
        (["train.max_iter=0"], "at least 1"),
        (["SOLVER.BASE_LR", "0.1"], "is a YACS key"),
        (["my", "folder"], "is not key=value"),
        (["train.max_iter=5", "--methods", "iounet"], "Did you mean iou_net?"),
        (
            ["--config-file", "small/faster_rcnn_R18_FPN.py"],
            "Did you mean small/faster_rcnn_R_18_FPN.py?",
        ),
        (["data.train_json=missing.json"], "missing.json"),
        (["data.image_root=nowhere"], "nowhere"),
        (["data.train_json="], "needs data.path"),
        (["data.train_json=", "dataloader.train.dataset.names=mine"], "registered as 'mine'"),
        (["train.init_checkpoint=missing.pth"], "missing.pth"),
        (["dataloader.train.num_workers=-1"], "num_workers must be at least 0"),
        (["optimizer.lr=${nowhere}"], "nowhere"),
        (["model.roi_heads.box_head.fc_dims=[8]"], "input_shape.channels must be the head's 8"),
        (["model.proposal_generator.anchor_generator.aspect_ratios=[1,2,3,4]"], "num_anchors is 3"),
        (["train.device=tpu9"], "train.device"),
        (["dataloader.train.total_batch_size=0"], "total_batch_size"),
        (["model.backbone.bottom_up.stem.norm=FrozenBN"], "frozen norms"),
        (["--methods", "iou_net,freeze"], "needs a trained detector"),
        (["--eval-only"], "needs train.init_checkpoint"),
    ],
)
def test_a_mistake_gives_a_short_message(train, tmp_path, capsys, arguments, message):
    assert train(tmp_path, *arguments) == 1
    error = capsys.readouterr().err
    assert message in error
    assert len(error.splitlines()) == 1
    assert not (tmp_path / "config.yaml").exists()


def test_methods_are_listed(capsys):
    assert main(["train", "--list-methods"]) == 0
    assert {line.split()[0] for line in capsys.readouterr().out.splitlines()} == set(METHODS)


def test_help_does_not_wait_for_pytorch():
    process = runs.start("-X", "importtime", "train_net.py", "--help")
    output = process.communicate()[0]
    assert "--eval-only" in output
    assert " torch" not in output
