import torch
from detectron2.config import LazyCall as L
from fvcore.common.param_scheduler import (
    CompositeParamScheduler,
    ConstantParamScheduler,
    CosineParamScheduler,
    LinearParamScheduler,
    MultiStepParamScheduler,
)

from iou_d2 import solver
from iou_d2.solver import Warmup, parameter_groups

SGD = L(torch.optim.SGD)(
    params=L(parameter_groups)(lr="${..lr}", backbone_lr_factor=1.0, weight_decay_norm=0.0),
    lr=0.02,
    momentum=0.9,
    weight_decay=1e-4,
)

AdamW = L(torch.optim.AdamW)(
    params=L(parameter_groups)(lr="${..lr}", backbone_lr_factor=0.2, weight_decay_norm=0.0),
    lr=1e-3,
    weight_decay=0.05,
    fused=True,
)

Muon = L(solver.Muon)(
    params=L(parameter_groups)(
        lr="${..lr}", backbone_lr_factor=0.2, matrix_lr_factor=2.0, weight_decay_norm=0.0
    ),
    lr=1e-3,
    weight_decay=0.05,
    fused=True,
)

# The schedules stretch to train.max_iter. Their warm-up does not.
steps_1x = L(Warmup)(
    scheduler=L(MultiStepParamScheduler)(values=[1.0, 0.1, 0.01], milestones=[60000, 80000, 90000]),
    warmup_iters=1000,
    warmup_factor=0.001,
    max_iter="${..train.max_iter}",
)

cosine = L(Warmup)(
    scheduler=L(CosineParamScheduler)(start_value=1.0, end_value=0.0),
    warmup_iters=50,
    warmup_factor=0.01,
    max_iter="${..train.max_iter}",
)

flat_then_linear = L(Warmup)(
    scheduler=L(CompositeParamScheduler)(
        schedulers=[
            L(ConstantParamScheduler)(value=1.0),
            L(LinearParamScheduler)(start_value=1.0, end_value=0.0),
        ],
        lengths=[0.3, 0.7],
        interval_scaling=["rescaled", "rescaled"],
    ),
    warmup_iters=50,
    warmup_factor=0.01,
    max_iter="${..train.max_iter}",
)
