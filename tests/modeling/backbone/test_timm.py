import pytest
import torch
from detectron2 import modeling as d2
from detectron2.config import LazyCall as L
from detectron2.layers import ShapeSpec
from torch import nn
from torch.testing import assert_close

import iou_d2
from iou_d2 import modeling as m
from iou_d2.config import build
from iou_d2.config.shorthands import expand_shorthands
from iou_d2.lazy import without_downloads
from tests.support.methods import EVERYTHING, check_inference, check_training_step
from tests.support.models import make_batch, shrink_zoom, tiny_config


class Pyramid(d2.Backbone):
    """Stands in for `SimpleFeaturePyramid`, which only Detectron2's main branch has."""

    def __init__(self, net, out_channels, in_feature, scale_factors, top_block):
        super().__init__()
        self.net, self.width = net, out_channels
        self.narrow = nn.Conv2d(net.output_shape()[in_feature].channels, out_channels, 1)

    size_divisibility = 64

    def forward(self, x):
        x = self.narrow(self.net(x)["last_feat"])
        return {
            f"p{k}": nn.functional.interpolate(x, scale_factor=2.0 ** (4 - k)) for k in range(2, 7)
        }

    def output_shape(self):
        return {f"p{k}": ShapeSpec(channels=self.width, stride=2**k) for k in range(2, 7)}


@pytest.mark.parametrize("name", ["test_resnet", "test_convnext", "test_vit"])
def test_timm_backbones_take_every_method(name):
    cfg = tiny_config()
    if name == "test_vit":
        cfg.model.backbone = L(getattr(d2, "SimpleFeaturePyramid", Pyramid))(
            net=L(m.TimmBackbone)(name=name, out_features=["last_feat"]),
            in_feature="last_feat",
            out_channels=16,
            scale_factors=[4.0, 2.0, 1.0, 0.5],
            top_block=L(d2.backbone.fpn.LastLevelMaxPool)(),
        )
    else:
        cfg.train.backbone = name
        expand_shorthands(cfg)
    iou_d2.add_methods(cfg, EVERYTHING["faster_rcnn"])
    shrink_zoom(cfg.model.zoom)
    model = build(cfg, "model", **without_downloads(cfg.model))
    check_training_step(model, make_batch())
    check_inference(model, make_batch())


def test_the_timm_adapter_gives_the_weights_their_own_normalisation():
    import timm

    adapter = m.TimmBackbone(
        name="test_convnext",
        pretrained=False,
        pixel_mean=[10, 20, 30],
        pixel_std=[1, 2, 3],
        input_format="BGR",
    ).eval()
    rgb, seen = 255 * torch.rand(1, 3, 32, 32), []
    adapter.model.register_forward_pre_hook(lambda _, x: seen.append(x[0]))
    adapter(
        (rgb.flip(1) - torch.tensor([10, 20, 30])[:, None, None])
        / torch.tensor([1, 2, 3])[:, None, None]
    )
    settings = timm.get_pretrained_cfg("test_convnext")
    mean, std = (torch.tensor(x)[:, None, None] for x in (settings.mean, settings.std))
    assert_close(seen[0], (rgb / 255 - mean) / std)


@pytest.mark.parametrize("first", [2, 3, 4])
@pytest.mark.parametrize("freeze_at", [0, 1, 2, 3])
def test_timm_stages_are_frozen_whether_or_not_they_are_outputs(first, freeze_at):
    features = [f"res{k}" for k in range(first, 6)]
    adapter = m.TimmBackbone(
        name="test_convnext", pretrained=False, out_features=features, freeze_at=freeze_at
    )
    frozen = {k.split(".")[0] for k, x in adapter.model.named_parameters() if not x.requires_grad}
    assert frozen == {
        x for y in [["stem_0", "stem_1"], ["stages_0"], ["stages_1"]][:freeze_at] for x in y
    }
    strides = {k: 64 // x.shape[2] for k, x in adapter(torch.zeros(1, 3, 64, 64)).items()}
    assert strides == {f"res{k}": 2**k for k in range(first, 6)}
