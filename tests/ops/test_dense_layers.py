import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

from iou_d2.ops.dense_layers import BiasGelu, RowNorm, residual_mlp
from tests.support.kernels import ISAS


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
