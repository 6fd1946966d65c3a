"""The fast layers give the results of the layers that they replace."""

from copy import deepcopy

import pytest
import torch
from detectron2.layers import Conv2d, DeformConv, FrozenBatchNorm2d
from models import tiny_model
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

from iou_d2.acceleration import accelerate
from iou_d2.ops.convolution import winograd_conv2d, winograd_weights

ISAS = ["baseline", "avx2", "avx512"]


def kernels_run(call):
    with torch.autograd.profiler.profile() as profile:
        result = call()
    return result, {x.name for x in profile.function_events if x.name.startswith("iou_d2::")}


@pytest.mark.parametrize("isa", ISAS)
@pytest.mark.parametrize("shape", [(1, 16, 1, 1), (2, 32, 13, 18), (1, 48, 61, 35), (3, 16, 8, 4)])
def test_winograd_is_the_convolution(monkeypatch, isa, shape):
    monkeypatch.setenv("IOU_D2_CPU", isa)
    x, weight, bias = torch.randn(shape), torch.randn(128, shape[1], 3, 3), torch.randn(128)
    wanted = F.conv2d(x.double(), weight.double(), bias.double(), padding=1).float()
    for relu in (False, True):
        got = winograd_conv2d(x, winograd_weights(weight), bias, relu)
        assert_close(got, wanted.relu() if relu else wanted, rtol=0, atol=2e-5 * wanted.abs().max())


@torch.no_grad()
def test_a_fast_convolution_follows_edits_to_its_weights_and_norm():
    stock = Conv2d(16, 64, 3, padding=1, norm=FrozenBatchNorm2d(64), activation=nn.ReLU()).eval()
    fast, x = accelerate(deepcopy(stock)), torch.randn(1, 16, 20, 24)
    edits = [
        lambda conv: None,
        lambda conv: conv.weight.mul_(2),
        lambda conv: conv.norm.running_mean.add_(0.3),
        lambda conv: setattr(conv, "norm", nn.GroupNorm(4, 64)),
    ]
    for k, edit in enumerate(edits):
        edit(stock), edit(fast)
        got, ran = kernels_run(lambda: fast(x))
        assert_close(got, stock(x), rtol=0, atol=1e-4)
        assert ran == ({"iou_d2::winograd_conv"} if k < 3 else set())


@pytest.mark.parametrize("isa", ISAS)
@pytest.mark.parametrize("bfloat16", [False, True])
@pytest.mark.parametrize(("size", "shape"), [(7, (3, 40, 6, 9)), (5, (2, 16, 2, 11))])
def test_depthwise_gradients(monkeypatch, isa, bfloat16, size, shape):
    monkeypatch.setenv("IOU_D2_CPU", isa)
    stock = nn.Conv2d(shape[1], shape[1], size, padding=size // 2, groups=shape[1])
    fast, x, pull = (
        accelerate(deepcopy(stock)),
        torch.randn(shape).requires_grad_(),
        torch.randn(shape),
    )
    with torch.autocast("cpu", enabled=bfloat16):
        output = fast(x).float()
    got, ran = kernels_run(lambda: torch.autograd.grad(output, [x, *fast.parameters()], pull))
    assert ran == {"iou_d2::depthwise_weight_grad"}
    for ours, wanted in zip(
        got, torch.autograd.grad(stock(x), [x, *stock.parameters()], pull), strict=True
    ):
        assert_close(ours, wanted, rtol=0, atol=(2e-2 if bfloat16 else 1e-5) * wanted.abs().max())


def test_bfloat16_gradients_on_a_single_column():
    layer = accelerate(tiny_model("retinanet")).backbone.top_block.p7
    x = torch.randn(4, 16, 2, 1).bfloat16()
    with torch.autocast("cpu", torch.bfloat16):
        (got,) = torch.autograd.grad(layer(x).sum(), layer.weight)
    wanted = torch.zeros_like(got)
    wanted[:, :, 1:, 1] = x.float().sum(0)[..., 0]  # the other taps see only padding
    assert_close(got, wanted)


def test_deformable_convolutions_keep_the_layout_that_their_kernel_needs():
    model = accelerate(nn.Sequential(nn.Conv2d(3, 8, 3), DeformConv(8, 8, 3)))
    assert all(x.is_contiguous() for x in model.parameters())
    assert not accelerate(nn.Conv2d(3, 8, 3)).weight.is_contiguous()
