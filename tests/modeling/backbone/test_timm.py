import re
import shutil

import pytest
import timm
import torch
import yaml
from detectron2 import modeling as d2
from detectron2.config import LazyCall as L
from detectron2.layers import ShapeSpec
from safetensors.torch import save, save_file
from torch import nn
from torch.testing import assert_close

import iou_d2
from iou_d2 import modeling as m
from iou_d2.config import build, load_config, save_config
from iou_d2.config.backbones import use_backbone
from iou_d2.config.shorthands import expand_backbone
from iou_d2.errors import UserError
from iou_d2.lazy import without_downloads
from iou_d2.modeling.backbone.timm import IMAGENET_STD
from tests.support import runs
from tests.support.methods import EVERYTHING, check_inference, check_training_step
from tests.support.models import make_batch, save_run, shrink_zoom, tiny_config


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
        expand_backbone(cfg)
    iou_d2.add_methods(cfg, EVERYTHING["faster_rcnn"])
    shrink_zoom(cfg.model.zoom)
    model = build(cfg, "model", **without_downloads(cfg.model))
    check_training_step(model, make_batch())
    check_inference(model, make_batch())


def test_the_timm_adapter_gives_the_weights_their_own_normalisation():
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


SMALL_SWIN = {"embed_dim": 8, "depths": [2, 1, 1, 1], "num_heads": [1, 1, 1, 1]}


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("swin_tiny_patch4_window7_224", SMALL_SWIN),
        ("swinv2_tiny_window8_256", SMALL_SWIN),
        ("maxvit_pico_rw_256", {"img_size": 128}),
        ("regnety_002", {}),
    ],
)
def test_a_family_takes_any_size_and_trains_every_weight_that_is_not_frozen(name, options):
    adapter = m.TimmBackbone(name=name, pretrained=False, freeze_at=2, options=options)
    maps = adapter(torch.randn(2, 3, 96, 160))
    assert {key: found.shape[1:] for key, found in maps.items()} == {
        key: (shape.channels, 96 // shape.stride, 160 // shape.stride)
        for key, shape in adapter.output_shape().items()
    }
    sum(found.square().sum() for found in maps.values()).backward()
    assert all(x.requires_grad == (x.grad is not None) for x in adapter.parameters())
    assert not next(adapter.model.parameters()).requires_grad


def test_patches_of_14_are_resampled_to_a_pyramids_stride(tmp_path):
    name, options = "vit_small_patch14_dinov2", {"depth": 1}
    source = timm.create_model(name, **options)
    torch.save(source.state_dict(), file := tmp_path / "dino.pth")
    adapter = m.TimmBackbone(
        name=name, out_features=["last_feat"], init_checkpoint=str(file), options=options
    )
    assert adapter(torch.zeros(1, 3, 64, 96))["last_feat"].shape == (1, 384, 4, 6)
    assert torch.equal(adapter.model.model.pos_embed, source.pos_embed)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("efficientformerv2_s0", "only images of the size that it was made for, 224 px"),
        ("legacy_xception", "do not line up"),
        ("test_convnext.r160_in1q", "There are: test_convnext.r160_in1k"),
        ("convnext_ato", "Did you mean convnext_atto"),
        ("test_vit", "no map res2"),
        ("local-dir:nowhere", "config.json of local-dir:nowhere"),
    ],
)
def test_what_cannot_be_a_backbone_is_refused_with_the_cause(name, cause):
    with pytest.raises(UserError, match=cause):
        m.TimmBackbone(name=name, pretrained=False)


def test_a_file_with_other_weights_is_refused(tmp_path):
    torch.save(timm.create_model("test_resnet").state_dict(), tmp_path / "other.pth")
    (tmp_path / "damaged.pth").write_text("no weights")
    for name in ("other.pth", "damaged.pth", "missing.pth"):
        with pytest.raises(UserError, match=name):
            m.TimmBackbone(name="test_convnext", init_checkpoint=str(tmp_path / name))


@pytest.fixture
def published_model(tmp_path):
    """A folder as timm publishes one, with an architecture and a normalisation of its own."""
    model = timm.create_model("test_convnext", dims=[8, 16, 24, 32], num_classes=5)
    settings = {"mean": [0.1, 0.2, 0.3], "std": [0.4, 0.5, 0.6], "license": "cc-by-nc-4.0"}
    described = {"architecture": "test_convnext", "num_classes": 5}
    described["model_args"] = {"dims": [8, 16, 24, 32]}
    described["pretrained_cfg"] = model.pretrained_cfg | settings
    (folder := tmp_path / "published").mkdir()
    runs.write(folder / "config.json", described)
    save_file(model.state_dict(), folder / "model.safetensors")
    return folder


@pytest.mark.parametrize("kind", ["local-dir", "hf-hub"])
def test_a_run_records_its_weights_and_opens_without_their_source(
    kind, published_model, hub, tmp_path
):
    hub.files = {f"me/mine/{x.name}": x.read_bytes() for x in published_model.iterdir()}
    source = f"local-dir:{published_model}" if kind == "local-dir" else "hf-hub:me/mine"
    cfg = tiny_config()
    use_backbone(cfg.model, source)
    adapter = build(cfg, "model.backbone.bottom_up")
    oracle = timm.create_model(f"local-dir:{published_model}", pretrained=True, features_only=True)
    assert_close(adapter.model.state_dict(), oracle.state_dict())
    assert adapter.origin == (source, "cc-by-nc-4.0")
    assert_close(
        adapter.gain.flatten(), torch.tensor(IMAGENET_STD) / 255 / torch.tensor([0.4, 0.5, 0.6])
    )

    run = save_run(cfg, tmp_path / "run")
    shutil.rmtree(published_model)
    shutil.rmtree(hub.cache, ignore_errors=True)
    hub.files, hub.requests = {}, 0
    reopened = iou_d2.Predictor(run).model.backbone.bottom_up
    assert_close((reopened.gain, reopened.offset), (adapter.gain, adapter.offset))
    save_config(load_config(run / "config.yaml"), run / "config.yaml")  # as resuming does
    assert hub.requests == 0
    assert yaml.safe_load((run / "config.yaml").read_text())["pretrained_weights"] == [
        {"name": source, "licence": "cc-by-nc-4.0"},
        {"name": "resnet18.tv_in1k", "licence": "bsd-3-clause"},
    ]


def test_a_failed_download_is_told_at_once_and_its_advice_works(hub, tmp_path):
    hub.drops = True
    cfg = load_config("auto.py", "", ["train.backbone=test_convnext"])
    with pytest.raises(UserError, match="cannot download timm/test_convnext") as error:
        build(cfg, "model.backbone")
    assert hub.requests == 1
    source = timm.create_model("test_convnext")
    save_file(source.state_dict(), file := tmp_path / "model.safetensors")
    advice = re.findall(r"(\S+=)FILE", str(error.value))
    names = ["train.backbone=test_convnext", "model.zoom.network.backbone.name=test_convnext"]
    model = build(load_config("auto.py", "", [*names, *(f"{x}{file}" for x in advice)]), "model")
    for adapter in (model.backbone.bottom_up, model.zoom.network.backbone):
        assert torch.equal(adapter.model.stem_0.weight, source.stem[0].weight)


def test_cached_weights_need_no_connection(monkeypatch, hub):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_ETAG_TIMEOUT", 10**9)
    weights = save(timm.create_model("test_convnext").state_dict())
    hub.files = {"timm/test_convnext.r160_in1k/model.safetensors": weights}
    first = m.TimmBackbone(name="test_convnext")
    hub.drops, hub.requests = True, 0
    assert_close(m.TimmBackbone(name="test_convnext").model.state_dict(), first.model.state_dict())
    assert hub.requests == 0
    assert first.origin == ("test_convnext.r160_in1k", "apache-2.0")
