from copy import deepcopy

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

from iou_d2.acceleration import accelerate
from iou_d2.ops.convolution import winograd_conv2d, winograd_weights
from tests.support.kernels import ISAS, kernels_run


@pytest.mark.parametrize("isa", ISAS)
@pytest.mark.parametrize("shape", [(1, 16, 1, 1), (2, 32, 13, 18), (1, 48, 61, 35), (3, 16, 8, 4)])
def test_winograd_is_the_convolution(monkeypatch, isa, shape):
    monkeypatch.setenv("IOU_D2_CPU", isa)
    x, weight, bias = torch.randn(shape), torch.randn(128, shape[1], 3, 3), torch.randn(128)
    wanted = F.conv2d(x.double(), weight.double(), bias.double(), padding=1).float()
    for relu in (False, True):
        got = winograd_conv2d(x, winograd_weights(weight), bias, relu)
        assert_close(got, wanted.relu() if relu else wanted, rtol=0, atol=2e-5 * wanted.abs().max())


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
