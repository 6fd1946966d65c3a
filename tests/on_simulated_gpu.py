"""The GPU path under the stand-in. test_simulated_gpu.py runs this file in a process of its own."""

from functools import cache

import pytest
import torch
from detectron2 import modeling as d2
from detectron2.modeling.poolers import ROIPooler
from detectron2.utils.events import EventStorage

from iou_d2.cli.main import main
from iou_d2.config import build
from iou_d2.ops import backends, nms, prroi_pool
from tests.support.methods import EVERYTHING, ONE_STAGE, TRAINING
from tests.support.models import make_batch, tiny_config, tiny_zoom_overrides
from tests.support.simulated_gpu import CUDA, simulated_cuda


def as_stock(cfg):
    """The same model from Detectron2's own classes."""
    model, heads = cfg.model, cfg.model.get("roi_heads")
    model._target_ = d2.GeneralizedRCNN if heads else d2.RetinaNet
    for key in ("suppression", "test_stage"):
        (heads or model).pop(key, None)
    if heads:
        heads._target_ = (
            d2.roi_heads.CascadeROIHeads if "box_heads" in heads else d2.StandardROIHeads
        )
        model.proposal_generator._target_ = d2.proposal_generator.RPN
        heads.box_pooler._target_ = ROIPooler
    return cfg


def counts(cfg, kernels=False, dtype=None, objects=(4, 2)):
    """The waits and the launches of a training step and of a test image."""
    torch.manual_seed(0)
    model, batch, found = build(cfg, "model"), make_batch(objects), {}
    backends.prroi_kernels_work.cache_clear()
    for phase, given in (("train", batch), ("test", batch[:1])):
        with (
            simulated_cuda(kernels) as log,
            EventStorage(),
            torch.set_grad_enabled(phase == "train"),
        ):
            model.to("cuda").train(phase == "train")
            assert backends.prroi_kernels_work(CUDA) == kernels
            log.waits.clear(), log.launches.clear()
            with torch.autocast("cuda", dtype, enabled=dtype is not None):
                output = model(given)
            if phase == "train":
                sum(output.values()).backward()
            found[phase] = log.waits.copy(), log.launches.total()
            trained = [x for x in model.parameters() if x.requires_grad]
            assert all(x.grad.isfinite().all() for x in trained)
    return found


@cache
def stock_counts(kind, methods):
    return counts(as_stock(tiny_config(kind, methods)))


@pytest.mark.parametrize(
    ("kind", "method"),
    [
        *(("faster_rcnn", x) for x in ["", *TRAINING, "iou_net", "iou_net_plus", "libra", "pisa"]),
        *(("retinanet", x) for x in ["", *ONE_STAGE]),
    ],
)
def test_no_method_waits_much_more_than_stock(kind, method):
    """With PrRoIPool's reference, which waits more than its kernels."""
    stock = stock_counts(kind, "cascade" if method == "cascade" else "")
    for phase, (waits, _) in counts(tiny_config(kind, method)).items():
        assert waits.total() <= stock[phase][0].total() + 3, (phase, waits)


def test_iou_net_launches_few_operations():
    assert counts(tiny_config(methods="iou_net"), kernels=True)["test"][1] < 1000


@pytest.mark.parametrize(
    ("kind", "dtype", "objects"),
    [
        ("mask_rcnn", torch.float16, (4, 2)),
        ("faster_rcnn", None, (0, 0)),
        ("retinanet", torch.bfloat16, (3, 0)),
    ],
)
def test_all_methods_together_stay_on_the_device(kind, dtype, objects):
    cfg = tiny_config(kind, EVERYTHING[kind])
    for phase, (waits, launches) in counts(cfg, dtype is torch.float16, dtype, objects).items():
        assert 10 * waits.total() < launches, (phase, waits)


@pytest.mark.parametrize("kernels", [False, True])
def test_prroi_pool_uses_the_kernels_that_have_proved_themselves(caplog, kernels):
    backends.prroi_kernels_work.cache_clear()
    features, rois = torch.randn(1, 8, 9, 9), torch.tensor([[0.0, 1, 2, 7, 8]])
    with simulated_cuda(kernels) as log:
        for _ in range(2):
            log.launches.clear()
            got = prroi_pool(features.cuda(), rois.cuda(), 3).cpu()
        assert any(x.endswith(" pool") for x in log.launches) == kernels
    torch.testing.assert_close(got, prroi_pool(features, rois, 3))
    assert caplog.text.count("plain PyTorch") == (not kernels)


def test_nms_of_many_boxes_avoids_the_quadratic_kernel():
    corner = 3000 * torch.rand(20000, 2)
    inputs = torch.cat([corner, corner + 30], 1), torch.rand(20000), torch.randint(3, (20000,))
    with simulated_cuda() as log:
        kept = nms(*(x.cuda() for x in inputs), 0.5).cpu()
        assert not any(x.endswith(" nms") for x in log.launches)
    assert torch.equal(kept, nms(*inputs, 0.5))


def test_every_command(train, shapes, tmp_path):
    run, val, few = (
        tmp_path / "run",
        shapes / "val.json",
        ["train.max_iter=2", *tiny_zoom_overrides()],
    )
    on_gpu = [
        "train.device=cuda",
        "train.amp.enabled=True",
        "train.ema=True",
        "optimizer.fused=False",
    ]
    zoom_alone = ["--config-file", "box_refiner.py", *few, on_gpu[-1]]
    commands = [
        [
            "train",
            *train.arguments(run, "--methods", "cascade,iou_net,iou_net_plus,zoom", *few, *on_gpu),
        ],
        ["train", "--config-file", run / "config.yaml", "--resume", "train.max_iter=3"],
        ["train", "--config-file", run / "config.yaml", "--eval-only"],
        [
            "predict",
            run,
            shapes / "val_0001.png",
            "--pictures",
            "--yolo",
            "--output",
            tmp_path / "p",
        ],
        ["refine", run, val, "--output", tmp_path / "a.json"],
        ["refine", run, val, "--output", tmp_path / "b.json", "--set", "model.zoom=None"],
        ["report", run, "--max-images", "1"],
        ["calibrate", run],
        ["audit", val, "--output", tmp_path / "audit", *zoom_alone],
        ["tighten", val, "--output", tmp_path / "tighten", "--clean", val, *zoom_alone[2:]],
        [
            "compare",
            *train.arguments("")[:2],
            "--methods",
            "baseline",
            "--seeds",
            "0",
            "--output",
            tmp_path / "c",
            *on_gpu,
        ],
    ]
    backends.prroi_kernels_work.cache_clear()
    for command in commands:
        with simulated_cuda(kernels=True) as log:
            assert main(list(map(str, command))) == 0, command
            assert log.launches.total() > 100, command
