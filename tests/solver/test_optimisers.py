"""The optimisers and their groups."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from iou_d2.config import build
from iou_d2.solver import Muon, optimisers, parameter_groups
from tests.support.models import tiny_config

LAYOUTS = [torch.contiguous_format, torch.channels_last]


@pytest.mark.parametrize("bfloat16", [False, True])
@pytest.mark.parametrize("shape", [(40, 160), (160, 40), (40, 40)])
def test_orthogonalising_keeps_the_directions_and_evens_their_sizes(monkeypatch, bfloat16, shape):
    monkeypatch.setattr(optimisers, "has_bfloat16", lambda _: bfloat16)
    left, _, right = torch.linalg.svd(torch.randn(3, *shape), full_matrices=False)
    scales = torch.tensor([1e-6, 1, 1e4])[:, None, None]
    got = optimisers.orthogonalised(scales * left * torch.logspace(0, -1.5, 40) @ right)
    core = left.mT @ got @ right.mT
    sizes = core.diagonal(0, 1, 2)
    assert 0.35 < sizes.min() <= sizes.max() < 1.65
    assert (core - sizes.diag_embed()).abs().max() < (0.25 if bfloat16 else 1e-3)
    assert not optimisers.orthogonalised(torch.zeros(1, *shape)).any()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_muon_takes_pytorchs_steps_for_matrices_and_adamws_for_the_rest(monkeypatch, layout):
    # PyTorch's has one polynomial for all rounds, and takes a convolution only as a matrix.
    monkeypatch.setattr(optimisers, "_ROUNDS", [(3.4445, -4.775, 2.0315)] * 4)
    model = nn.Sequential(
        nn.Conv2d(8, 32, 3), nn.Conv2d(8, 32, 3), nn.Linear(32, 96), nn.Linear(96, 2)
    )
    model.to(memory_format=layout)
    ours = list(model.parameters())
    starts = [x.detach().flatten(min(1, x.dim() - 1)).clone() for x in ours]
    theirs = [x.clone().requires_grad_() for x in starts]
    matrices = [theirs[k] for k in (0, 2, 4)]
    oracles = [
        torch.optim.Muon(matrices, 0.02, 0.1, 0.9, ns_steps=4, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW([theirs[k] for k in (1, 3, 5, 6, 7)], 0.01, weight_decay=0.1),
    ]
    first, resumed = (
        Muon(parameter_groups(model, lr=0.01, matrix_lr_factor=2), weight_decay=0.1, fused=True)
        for _ in "ab"
    )
    for step, optimizer in enumerate([first] * 2 + [resumed] * 2):
        if step == 2:
            resumed.load_state_dict(first.state_dict())
        for a, b in zip(ours, theirs, strict=True):
            a.grad = torch.randn_like(a)
            b.grad = a.grad.reshape(b.shape).clone()
        for each in (optimizer, *oracles):
            each.step()
    for got, wanted, start in zip(ours, theirs, starts, strict=True):
        assert (got.reshape(start.shape) - wanted).norm() < 0.05 * (wanted - start).norm()


def test_muon_skips_a_step_that_overflows():
    model, scaler = nn.Linear(32, 32), torch.GradScaler("cpu")
    optimizer = Muon(parameter_groups(model, lr=0.01, matrix_lr_factor=2), fused=True)
    before = [x.clone() for x in model.parameters()]
    scaler.scale(model(torch.full((1, 32), torch.inf)).sum()).backward()
    scaler.step(optimizer)
    assert_close(list(model.parameters()), before)


def test_output_layers_stay_with_adamw_however_many_classes_there_are():
    cfg = tiny_config()
    cfg.model.roi_heads.num_classes = 80
    cfg.model.roi_heads.box_head.fc_dims = [64]
    cfg.model.roi_heads.box_predictor.input_shape.channels = 64
    model = build(cfg, "model")
    groups = parameter_groups(model, lr=1.0, matrix_lr_factor=2)
    marked = {x for group in groups if group.get("orthogonal") for x in group["params"]}
    names = [k for k, x in model.roi_heads.named_parameters() if x in marked]
    assert names == ["box_head.fc1.weight"]
