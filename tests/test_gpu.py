"""Whole models on a real GPU, for `make gpu-check`."""

import pytest
import torch

from iou_d2.ops import backends
from tests.support import runs
from tests.support.methods import EVERYTHING, check_inference, check_training_step
from tests.support.models import make_batch, tiny_model

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def test_the_pooling_kernels_prove_themselves():
    assert backends.prroi_kernels_work(torch.device("cuda", 0))


@pytest.mark.parametrize("kernels", ["", "0", "1"])
@pytest.mark.parametrize("kind", EVERYTHING)
@pytest.mark.parametrize("dtype", [None, torch.float16, torch.bfloat16])
def test_all_methods_together(monkeypatch, kernels, kind, dtype):
    monkeypatch.setattr(backends, "CUDA_KERNELS", kernels)
    model = tiny_model(kind, EVERYTHING[kind]).cuda()
    with torch.autocast("cuda", dtype, enabled=dtype is not None):
        for objects in [(4, 2), (0, 0)]:
            check_training_step(model, make_batch(objects))
        check_inference(model, make_batch())


def test_evaluation_agrees_with_the_cpu(train, iou_run, tmp_path):
    start = f"train.init_checkpoint={iou_run / 'model_final.pth'}"
    assert (
        train(tmp_path, "--methods", "iou_net,freeze", "--eval-only", start, "train.device=cuda")
        == 0
    )
    assert runs.metrics(tmp_path)["bbox/AP"] == pytest.approx(
        runs.metrics(iou_run)["bbox/AP"], abs=2
    )


def test_mixed_precision_training_learns_as_on_the_cpu(train, base_run, tmp_path):
    assert train(tmp_path, "train.max_iter=300", "train.device=cuda", "train.amp.enabled=True") == 0
    assert runs.metrics(tmp_path)["bbox/AP50"] > 0.6 * runs.metrics(base_run)["bbox/AP50"]
