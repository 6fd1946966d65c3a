import pickle
import re

import numpy as np
import pytest
import torch
import torchvision
from safetensors.torch import save_file
from torch.testing import assert_close

from iou_d2.checkpoint.classes import with_classes
from iou_d2.checkpoint.files import read_weights
from iou_d2.checkpoint.matching import load_weights
from iou_d2.config import build, load_config
from iou_d2.errors import UserError
from tests.support import runs
from tests.support.models import tiny_zoom_overrides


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


def test_fine_tuning_keeps_what_old_classes_learnt_when_one_is_added(
    train, zoom_run, shapes, tmp_path, capsys
):
    content = runs.read(shapes / "train.json")
    content["categories"].insert(0, {"id": 0, "name": "blob"})
    content["annotations"][0]["category_id"] = 0
    data = [f"data.train_json={runs.write(tmp_path / 'a.json', content)}", "data.val_json="]
    settings = [f"data.image_root={shapes}", f"train.init_checkpoint={zoom_run}", "optimizer.lr=0"]
    zoom = ["--methods", "zoom", *tiny_zoom_overrides(), "optimizer.params.zoom_lr=0"]
    assert train(tmp_path / "out", *zoom, *data, *settings) == 0
    assert re.search(r"3 classes keep .* start afresh:\s+blob", capsys.readouterr().out)
    before, after = runs.weights(zoom_run), runs.weights(tmp_path / "out")
    for name, new_rows in [
        (FC1, 0),
        ("roi_heads.box_predictor.cls_score.weight", 1),
        ("zoom.network.class_embedding", 1),
        ("zoom.network.class_head.1.bias", 1),
    ]:
        assert torch.equal(before[name], after[name][new_rows:]), name


@pytest.mark.parametrize(("name", "rows"), [("head.cls_score.bias", 1), ("offset_pred.bias", 4)])
def test_each_anchor_keeps_its_rows_for_each_class(name, rows):
    def labelled(anchors, classes):
        values = [100 * anchor + number for anchor in range(anchors) for number in classes]
        return {name: torch.tensor(values).repeat_interleave(rows)}

    trained, wanted = ([{"id": None, "name": x} for x in names] for names in ("abc", "cdab"))
    got = with_classes(labelled(5, [1, 2, 3]), trained, labelled(5, [9] * 4), wanted)
    assert_close(got, labelled(5, [3, 9, 1, 2]))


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
