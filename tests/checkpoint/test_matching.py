import pickle

import numpy as np
import pytest
import torch
import torchvision
from safetensors.torch import save_file
from torch.testing import assert_close

from iou_d2.checkpoint.files import read_weights
from iou_d2.checkpoint.matching import load_weights
from iou_d2.config import build, load_config
from iou_d2.errors import UserError
from tests.support import runs


def edited(run, path, edit):
    content = torch.load(run / "model_final.pth")
    edit(content)
    torch.save(content, path)
    return f"train.init_checkpoint={path}"


FC1 = "roi_heads.box_head.fc1.weight"


@pytest.mark.parametrize(
    ("edit", "arguments", "message"),
    [
        (lambda c: c["model"].pop(FC1), [], f"{FC1}: missing"),
        (lambda c: c["model"].update({FC1: torch.zeros(2, 2)}), [], f"{FC1}: [2, 2] in the file"),
        (lambda c: c["model"][FC1].fill_(torch.nan), [], f"{FC1}: not finite"),
        (
            lambda c: c["model"].update({"backbone.balance.x": torch.zeros(1)}),
            [],
            "balance.x: not in the model",
        ),
        (lambda c: c.update(format_version=99), [], "newer iou_d2"),
        (lambda c: None, ["--methods", "iou_nms"], "iou_branch.head.iou_pred.weight: missing"),
        (lambda c: None, ["--methods", "prroi_pool"], "ROIAlignV2 in training, PrRoIPool now"),
        (lambda c: None, ["model.input_format=BGR"], "RGB in training, BGR now"),
    ],
)
def test_evaluation_refuses_weights_that_do_not_fit(
    train, base_run, tmp_path, capsys, edit, arguments, message
):
    assert (
        train(
            tmp_path / "out", "--eval-only", edited(base_run, tmp_path / "a.pth", edit), *arguments
        )
        == 1
    )
    assert message in capsys.readouterr().err


def test_fine_tuning_lists_what_it_resets(train, base_run, tmp_path, capsys):
    start = edited(base_run, tmp_path / "a.pth", lambda c: c["classes"][0].update(name="oval"))
    assert train(tmp_path / "out", start, "optimizer.lr=0") == 0
    assert "box_predictor.cls_score: trained for other classes" in capsys.readouterr().out
    before, after = runs.weights(base_run), runs.weights(tmp_path / "out")
    assert torch.equal(before[FC1], after[FC1])
    assert not torch.equal(
        *(x["roi_heads.box_predictor.cls_score.weight"] for x in (before, after))
    )


def test_fine_tuning_refuses_a_checkpoint_that_matches_nothing(train, tmp_path, capsys):
    torch.save({"encoder.weight": torch.zeros(3)}, tmp_path / "a.pth")
    assert train(tmp_path / "out", f"train.init_checkpoint={tmp_path / 'a.pth'}") == 1
    assert "matches none" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("config", "depth"), [("small/faster_rcnn_R_18_FPN.py", 18), ("faster_rcnn_R_50_FPN_1x.py", 50)]
)
def test_imagenet_weights_give_torchvisions_features(tmp_path, config, depth):
    theirs = torchvision.models.get_model(f"resnet{depth}")
    rgb = torch.rand(2, 3, 64, 64) * 255
    normalised = torchvision.transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])(
        rgb / 255
    )
    theirs(normalised)  # gives the norms statistics of their own
    save_file(theirs.state_dict(), tmp_path / "a.safetensors")
    weights, cfg = read_weights(str(tmp_path / "a.safetensors")), load_config(config)
    if depth == 50:
        with pytest.raises(UserError, match="stride_in_1x1=False"):
            load_weights(build(cfg, "model"), cfg, weights, [], "backbone")
        cfg.model.backbone.bottom_up.stages.stride_in_1x1 = False
    ours = build(cfg, "model")
    load_weights(ours, cfg, weights, [], "backbone")
    images = ours.preprocess_image(
        [{"image": x if cfg.model.input_format == "RGB" else x.flip(0)} for x in rgb]
    )
    wanted = torch.nn.Sequential(*list(theirs.eval().children())[:-2])(normalised)
    assert_close(ours.backbone.bottom_up(images.tensor)["res5"], wanted, rtol=1e-3, atol=1e-3)


def test_weights_of_a_deeper_resnet_are_refused(tmp_path):
    torch.save(torchvision.models.resnet34().state_dict(), tmp_path / "a.pth")
    cfg = load_config("small/faster_rcnn_R_18_FPN.py")
    with pytest.raises(UserError, match=r"res2\.2\.conv1\.weight: not in the model"):
        load_weights(
            build(cfg, "model"), cfg, read_weights(str(tmp_path / "a.pth")), [], "backbone"
        )


def test_caffe2_imagenet_weights(tmp_path):
    """The layout of Detectron2's R-50.pkl."""
    cfg = load_config("faster_rcnn_R_50_FPN_1x.py")
    model, blobs, wanted = build(cfg, "model"), {"fc1000_w": np.zeros((9, 9), "float32")}, {}
    branches = {
        "shortcut": "branch1",
        "conv1": "branch2a",
        "conv2": "branch2b",
        "conv3": "branch2c",
    }
    ends = {"weight": "w", "norm.weight": "bn_s", "norm.bias": "bn_b"}
    for name, tensor in model.backbone.bottom_up.state_dict().items():
        if "running" not in name:
            parts = name.split(".", 2 if "stem" in name else 3)
            layer = "res_conv1" if "stem" in name else f"{parts[0]}_{parts[1]}_{branches[parts[2]]}"
            wanted[name] = torch.rand(tensor.shape)
            blobs[f"{layer}_{ends[parts[-1]]}".replace("res_conv1_w", "conv1_w")] = wanted[
                name
            ].numpy()
    (tmp_path / "R-50.pkl").write_bytes(pickle.dumps(blobs, 2))
    load_weights(model, cfg, read_weights(str(tmp_path / "R-50.pkl")), [], "backbone")
    state = model.backbone.bottom_up.state_dict()
    assert all(torch.equal(state[name], tensor) for name, tensor in wanted.items())
