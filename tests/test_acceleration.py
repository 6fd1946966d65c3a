"""The fast layers give the results of the layers that they replace."""

from copy import deepcopy

import pytest
import timm
import torch
from detectron2.layers import Conv2d, DeformConv, FrozenBatchNorm2d
from models import tiny_model
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

from iou_d2.acceleration import accelerate
from iou_d2.ops.convolution import winograd_conv2d, winograd_weights
from iou_d2.ops.dense_layers import BiasGelu, RowNorm, residual_mlp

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


def check_against_float64(ours, oracle, x, *parameters):
    """The result and every gradient, to the precision of `x`."""
    pull = torch.randn(x.shape).to(x.dtype)
    sides = []
    for function, cast in ((ours, torch.clone), (oracle, torch.Tensor.double)):
        inputs = [cast(y).requires_grad_() for y in (x, *parameters)]
        result = function(*inputs)
        sides.append([result, *torch.autograd.grad(result, inputs, cast(pull))])
    precision = 1e-2 if x.dtype == torch.bfloat16 else 1e-5
    for got, wanted in zip(*sides, strict=True):
        assert_close(got.double(), wanted, rtol=precision, atol=precision * max(len(x), 1) ** 0.5)


@pytest.mark.parametrize("isa", ISAS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("rows", [0, 1, 600])
def test_gelu_and_layer_norm(monkeypatch, isa, dtype, rows):
    monkeypatch.setenv("IOU_D2_CPU", isa)
    x = (5 * torch.randn(rows, 48)).to(dtype)
    check_against_float64(BiasGelu.apply, lambda x, b: F.gelu(x + b), x, torch.randn(48))
    check_against_float64(
        lambda *xs: RowNorm.apply(*xs, 0.1),
        lambda x, *xs: F.layer_norm(x, [40], *xs, 0.1),
        x[:, :40] + 30,
        *torch.randn(2, 40),
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_gelu_passes_on_what_is_huge_or_not_a_number(dtype):
    x = torch.tensor([[torch.nan, torch.inf, 1e30, 0.0] * 4], dtype=dtype)
    assert_close(BiasGelu.apply(x, torch.zeros(16)), x, equal_nan=True)


@pytest.mark.parametrize("isa", ISAS)
@pytest.mark.parametrize(("rows", "width"), [(0, 8), (1, 8), (48, 40), (215, 24), (97, 160)])
def test_residual_mlp(monkeypatch, isa, rows, width):
    monkeypatch.setenv("IOU_D2_CPU", isa)
    x, residual = torch.randn(2, rows, width)
    first, second = nn.Linear(width, 3 * width), nn.Linear(3 * width, width)
    scale, parameters = torch.randn(width), [*first.parameters(), *second.parameters()]
    with torch.no_grad():
        got = residual_mlp(x, residual, *parameters, scale)
        with pytest.raises(RuntimeError, match="fit their inputs"):
            residual_mlp(x, residual, *parameters[:2], *parameters[:2], scale)
        wanted = residual + scale * second.double()(F.gelu(first.double()(x.double())))
    assert_close(got, wanted.float())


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
    assert ("iou_d2::bias_gelu" in ran) == fused
    with torch.autocast("cpu", enabled=bfloat16), torch.no_grad():
        tested, ran = kernels_run(lambda: fast.forward_features(x).float())
    assert ("iou_d2::residual_mlp" in ran) == (fused and not bfloat16)
    assert (tested - output).norm() < 1e-5 * output.norm()
    pull, sides = torch.randn(output.shape), []
    for model, y in ((fast, output), (stock, stock.forward_features(x))):
        sides.append([y, *torch.autograd.grad(y, list(model.stages.parameters()), pull)])
    for got, wanted in zip(*sides, strict=True):
        assert (got - wanted).norm() < (5e-2 if bfloat16 else 1e-5) * wanted.norm()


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
