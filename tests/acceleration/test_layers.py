from copy import deepcopy

import pytest
import timm
import torch
from detectron2.layers import Conv2d, DeformConv, FrozenBatchNorm2d
from torch import nn
from torch.testing import assert_close

from iou_d2.acceleration import accelerate
from tests.support.kernels import kernels_run
from tests.support.models import tiny_model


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


@pytest.mark.parametrize("bfloat16", [False, True])
@pytest.mark.parametrize(
    ("options", "fused"),
    [
        ({"conv_mlp": True}, True),
        ({"conv_mlp": False}, True),
        ({"act_layer": "gelu_tanh"}, False),
        ({"use_grn": True}, False),
    ],
)
def test_a_fast_convnext_gives_the_same_results_and_gradients(bfloat16, options, fused):
    stock = timm.create_model("test_convnext", ls_init_value=0.5, **{"act_layer": "gelu"} | options)
    for weight in stock.parameters():
        weight.data += 0.05 * torch.randn_like(weight)
    fast, x = accelerate(deepcopy(stock)), torch.randn(2, 3, 64, 96)
    with torch.autocast("cpu", enabled=bfloat16):
        output, ran = kernels_run(lambda: fast.forward_features(x).float())
    assert not ran
    with torch.autocast("cpu", enabled=bfloat16), torch.no_grad():
        tested, ran = kernels_run(lambda: fast.forward_features(x).float())
    assert ("iou_d2::convnext_mlp" in ran) == (fused and not bfloat16)
    assert (tested - output).norm() < 1e-5 * output.norm()
    pull, sides = torch.randn(output.shape), []
    for model, y in ((fast, output), (stock, stock.forward_features(x))):
        sides.append([y, *torch.autograd.grad(y, list(model.stages.parameters()), pull)])
    for got, wanted in zip(*sides, strict=True):
        assert (got - wanted).norm() < (5e-2 if bfloat16 else 1e-5) * wanted.norm()


def test_a_frozen_block_is_fused_unless_a_gradient_passes_through_it():
    stock = timm.create_model("test_convnext", act_layer="gelu", ls_init_value=0.5).stages[0]
    stock.requires_grad_(False)
    fast, x = accelerate(deepcopy(stock)), torch.randn(2, 24, 9, 7)
    output, ran = kernels_run(lambda: fast(x))
    assert ran == {"iou_d2::convnext_mlp"}
    assert_close(output, stock(x))
    x.requires_grad_()
    assert_close(*(torch.autograd.grad(stage(x).sum(), x) for stage in (fast, stock)))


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
