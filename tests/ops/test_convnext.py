import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

from iou_d2.ops.convnext import convnext_mlp
from tests.support.kernels import ISAS


@torch.no_grad()
@pytest.mark.parametrize("isa", ISAS)
@pytest.mark.parametrize(("rows", "width"), [(0, 8), (1, 8), (48, 40), (215, 24), (97, 160)])
def test_it_equals_the_layers_in_float64(monkeypatch, isa, rows, width):
    monkeypatch.setenv("IOU_D2_CPU", isa)
    x, residual, scale = 3 + torch.randn(rows, width), torch.randn(rows, width), torch.randn(width)
    norm = nn.LayerNorm(width, eps=0.1)
    norm.weight.normal_(), norm.bias.normal_()
    mlp = nn.Sequential(norm, nn.Linear(width, 3 * width), nn.GELU(), nn.Linear(3 * width, width))
    got = convnext_mlp(x, residual, [*mlp.parameters(), scale], norm.eps)
    assert_close(got, (residual + scale * mlp.double()(x.double())).float())


@pytest.mark.parametrize("value", [torch.nan, 1e30, -1e3, -9.0, -0.7, 0.0, 4.0, 11.0])
def test_gelu_over_its_whole_range(value):
    zeros, ones, identity = torch.zeros(8), torch.ones(8), torch.eye(8)
    parameters = [zeros, value * ones, identity, zeros, identity, zeros, ones]
    got = convnext_mlp(torch.randn(1, 8), zeros[None], parameters, 1e-6)
    assert_close(got[0], F.gelu(value * ones.double()).float(), equal_nan=True)


def test_shapes_that_do_not_fit_are_refused():
    x, ones, wide = torch.randn(3, 8), torch.ones(8), [torch.ones(16, 8), torch.ones(16)]
    with pytest.raises(RuntimeError, match="fit their inputs"):
        convnext_mlp(x, x, [ones, ones, *wide, *wide, ones], 1e-6)
    with pytest.raises(RuntimeError, match="one shape"):
        convnext_mlp(x, x[:2], [ones, ones, *wide, torch.ones(8, 16), ones, ones], 1e-6)
