import pytest
import torch
from detectron2.engine import DefaultTrainer
from detectron2.solver import build_lr_scheduler

from iou_d2.cli.main import main
from tests.support import runs
from tests.support.yacs_configs import FASTER, tutorial_config


def test_the_zoos_command(yacs_options, tmp_path):
    pairs = [str(x) for pair in yacs_options.items() for x in pair]
    command = ["train", "--config-file", str(FASTER), *pairs]
    assert (
        main(
            [
                *command,
                "OUTPUT_DIR",
                str(tmp_path / "a"),
                "DATALOADER.SAMPLER_TRAIN",
                "RepeatFactorTrainingSampler",
            ]
        )
        == 0
    )
    weights = ["MODEL.WEIGHTS", str(tmp_path / "a/model_final.pth")]
    for name, most in (("b", 100), ("c", 2)):
        more = ["TEST.DETECTIONS_PER_IMAGE", str(most), "OUTPUT_DIR", str(tmp_path / name)]
        assert main([*command, "--eval-only", *weights, *more]) == 0
    assert runs.results(tmp_path / "b") == runs.results(tmp_path / "a")
    assert len(runs.results(tmp_path / "c")) == 2 * 8 < len(runs.results(tmp_path / "b"))


@pytest.mark.parametrize(
    "solver",
    [
        {"MAX_ITER": 30},  # shorter than the warm-up
        {"MAX_ITER": 40, "STEPS": (10, 25, 90), "WARMUP_ITERS": 15, "WARMUP_METHOD": "constant"},
        {"MAX_ITER": 40, "LR_SCHEDULER_NAME": "WarmupCosineLR", "WARMUP_ITERS": 9},
        {"MAX_ITER": 10, "STEPS": (6,), "WARMUP_ITERS": 2, "REFERENCE_WORLD_SIZE": 2},
    ],
)
def test_a_yacs_schedule_gives_detectron2s_rates(yacs_options, tmp_path, solver):
    options = yacs_options | {f"SOLVER.{key}": value for key, value in solver.items()}
    stock = DefaultTrainer.auto_scale_workers(tutorial_config(options, tmp_path), 1)
    optimizer, wanted = torch.optim.SGD([torch.zeros(1)], stock.SOLVER.BASE_LR), []
    scheduler = build_lr_scheduler(stock, optimizer)
    for _ in range(stock.SOLVER.MAX_ITER):
        wanted.append(optimizer.param_groups[0]["lr"])
        optimizer.step(), scheduler.step()
    pairs = [str(x) for pair in options.items() for x in pair]
    assert (
        main(
            [
                "train",
                "--config-file",
                str(FASTER),
                *pairs,
                f"train.output_dir={tmp_path}",
                "train.log_period=1",
            ]
        )
        == 0
    )
    assert [x["lr"] for x in runs.history(tmp_path) if "lr" in x] == pytest.approx(wanted)
