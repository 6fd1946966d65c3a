import os
import resource
import shutil
import signal

import pytest
import torch
from torch.testing import assert_close

from iou_d2.cli.main import main
from iou_d2.config import build, load_config, save_config
from iou_d2.engine.setup import set_up_training
from iou_d2.engine.training import build_trainer
from tests.support import runs
from tests.support.commands import ALL, evaluate
from tests.support.models import tiny_config


def assert_same_weights(a, b):
    assert_close(runs.weights(a), runs.weights(b), rtol=0, atol=0)


def test_a_run_folder(base_run, shapes):
    names = {path.name for path in base_run.iterdir()}
    assert {"config.yaml", "model_final.pth", "model_best.pth", "log.txt"} <= names
    assert any(name.startswith("events.out.tfevents") for name in names)
    assert load_config(base_run / "config.yaml").model.roi_heads.num_classes == 3
    metrics = runs.metrics(base_run)
    assert metrics["bbox/AP50"] > 10
    reference = runs.pycocotools_scores(shapes / "val.json", runs.results(base_run))
    got = [metrics[f"bbox/{name}"] / 100 for name in ("AP", "AP50", "AP75", "AP90")]
    assert got == pytest.approx(
        [*reference.stats[:3], reference.eval["precision"][8, :, :, 0, 2].mean()]
    )


def test_the_iou_head_tightens_a_frozen_detector(base_run, iou_run, plus_run):
    before = runs.weights(base_run)
    for run in (iou_run, plus_run):
        assert_close({name: runs.weights(run)[name] for name in before}, before, rtol=0, atol=0)
        assert runs.metrics(run)["bbox/AP75"] > runs.metrics(base_run)["bbox/AP75"]


def test_switched_off_the_detections_are_the_detectors(base_run, iou_run, tmp_path):
    off = ["model.roi_heads.suppression.guided=False", "model.roi_heads.refiner=None"]
    results = runs.results(evaluate(iou_run, tmp_path, *off))
    assert all(0 <= result.pop("pred_iou") <= 1 for result in results)
    assert results == runs.results(base_run)


def test_evaluating_a_moved_run_repeats_it_and_leaves_it_alone(iou_run, tmp_path):
    moved = shutil.copytree(iou_run, tmp_path / "a b=c,é ${x}")
    before = runs.contents(moved)
    assert main(["train", "--config-file", str(moved / "config.yaml"), "--eval-only"]) == 0
    assert runs.contents(moved) == before
    assert runs.metrics(moved / "eval_1") == runs.metrics(iou_run)


def test_bfloat16_inference_stays_close(plus_run, tmp_path):
    """Box by box, as AP on a few images jumps whenever two scores swap."""
    half = runs.results(evaluate(plus_run, tmp_path, "train.amp.inference=True"))
    full = runs.results(plus_run)
    assert half != full
    shifts, changes = [], []
    for x in sorted(full, key=lambda x: -x["score"])[:20]:
        rivals = [y for y in half if all(y[k] == x[k] for k in ("image_id", "category_id"))]
        distances = (torch.tensor([y["bbox"] for y in rivals]) - torch.tensor(x["bbox"])).abs()
        shift, nearest = distances.amax(1).min(0)
        shifts.append(shift.item())
        changes.append(abs(rivals[nearest]["score"] - x["score"]))
    # NMS may choose another of two near-equal boxes, so a few can differ by more.
    assert sorted(shifts)[15] < 0.25
    assert sorted(changes)[15] < 0.02


def test_the_seed_decides_the_weights(train, tmp_path):
    for name, seed, workers in [("a", 1, 0), ("b", 1, 2), ("c", 2, 0)]:
        assert (
            train(tmp_path / name, f"train.seed={seed}", f"dataloader.train.num_workers={workers}")
            == 0
        )
    assert_same_weights(tmp_path / "a", tmp_path / "b")
    with pytest.raises(AssertionError):
        assert_same_weights(tmp_path / "a", tmp_path / "c")


@pytest.mark.parametrize(
    "amp", [["train.amp.enabled=False"], ["train.amp.enabled=True", "train.amp.dtype=float16"]]
)
def test_four_and_four_steps_equal_eight(train, tmp_path, capsys, amp):
    common = ["--methods", ALL, "data.val_json=", *amp]
    assert train(tmp_path / "whole", *common, "train.max_iter=8") == 0
    assert train(tmp_path / "halves", *common, "--resume") == 0
    assert "no checkpoint to resume" in capsys.readouterr().out
    assert train(tmp_path / "halves", *common, "train.max_iter=8", "--resume") == 0
    assert "train.max_iter: 4 -> 8" in capsys.readouterr().out
    assert_same_weights(tmp_path / "whole", tmp_path / "halves")


def test_a_changed_rate_applies_on_resuming(train, tmp_path):
    assert train(tmp_path) == 0
    before = runs.weights(tmp_path)["roi_heads.box_head.fc1.weight"]
    assert train(tmp_path, "--resume", "train.max_iter=6", "optimizer.lr=0") == 0
    assert torch.equal(runs.weights(tmp_path)["roi_heads.box_head.fc1.weight"], before)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_resuming_after_a_signal(train, tmp_path, number):
    settings = [
        "train.max_iter=30",
        "train.log_period=1",
        f"train.checkpointer.period={1 if number == signal.SIGKILL else 0}",
    ]
    process = runs.start("train_net.py", *train.arguments(tmp_path / "cut", *settings))
    next(line for line in process.stdout if line.startswith("step 3/"))
    process.send_signal(number)
    output = process.communicate()[0]
    assert process.returncode == (130 if number == signal.SIGINT else -9)
    assert "Traceback" not in output
    assert list((tmp_path / "cut").glob("model_0*.pth"))
    # Bits depend on the number of threads, and that process had one.
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    statuses = [
        train(tmp_path / "cut", *settings, "--resume"),
        train(tmp_path / "whole", "train.max_iter=30"),
    ]
    torch.set_num_threads(threads)
    assert statuses == [0, 0]
    assert_same_weights(tmp_path / "cut", tmp_path / "whole")
    lines = (tmp_path / "cut" / "metrics.json").read_text().splitlines()
    assert len(lines) == len(set(lines)) <= 30


def test_sigterm_to_the_whole_group_saves_although_the_loader_has_workers(train, tmp_path):
    settings = ["train.max_iter=9999", "train.log_period=1", "dataloader.train.num_workers=2"]
    arguments = train.arguments(tmp_path, *settings)
    process = runs.start("train_net.py", *arguments, start_new_session=True)
    next(line for line in process.stdout if line.startswith("step 3/"))
    os.killpg(process.pid, signal.SIGTERM)
    output = process.communicate(timeout=120)[0]  # which also waits for the workers to end
    assert (process.returncode, "Traceback" in output) == (130, False)
    assert len(list(tmp_path.glob("model_0*.pth"))) == 1


def test_a_full_disk_keeps_the_last_checkpoint(train, tmp_path, capsys):
    assert train(tmp_path) == 0
    before, limits = (
        (tmp_path / "model_final.pth").read_bytes(),
        resource.getrlimit(resource.RLIMIT_FSIZE),
    )
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(before) // 2, limits[1]))
    try:
        status = train(tmp_path, "--resume", "train.max_iter=6")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert status == 1
    assert f"cannot write {tmp_path / 'model_final.pth'}" in capsys.readouterr().err
    assert (tmp_path / "model_final.pth").read_bytes() == before
    assert not list(tmp_path.glob(".*partial"))
    assert train(tmp_path, "--resume", "train.max_iter=6") == 0


def test_a_finished_run_is_never_overwritten(train, tmp_path, capsys):
    assert train(tmp_path) == 0
    before = runs.contents(tmp_path)
    assert train(tmp_path, "train.seed=5") == 1
    assert "already holds a run" in capsys.readouterr().err
    assert runs.contents(tmp_path) == before
    metrics = runs.metrics(tmp_path)
    assert train(tmp_path, "--resume") == 0
    assert (tmp_path / "model_final.pth").read_bytes() == before[tmp_path / "model_final.pth"]
    assert runs.metrics(tmp_path) == metrics


def test_the_best_checkpoint_is_kept_beside_the_last(train, base_run, tmp_path):
    run = shutil.copytree(base_run, tmp_path / "run")
    # So high a rate ruins the model.
    ruin = ["train.max_iter=320", "optimizer.lr=0.03", "lr_multiplier.scheduler.end_value=1.0"]
    assert train(run, "--resume", *ruin) == 0
    assert runs.metrics(run)["bbox/AP"] < runs.metrics(base_run)["bbox/AP"]
    assert_close(runs.weights(run, "model_best.pth"), runs.weights(base_run), rtol=0, atol=0)


def test_divergence_names_the_loss_and_the_step(train, tmp_path, capsys):
    assert train(tmp_path, "optimizer.lr=1e30") == 1
    assert "diverged at step 2: loss_" in capsys.readouterr().err
    assert not list(tmp_path.glob("*.pth"))


@pytest.mark.parametrize("kind", ["mask_rcnn", "retinanet"])
def test_other_detectors_train_resume_and_score(kind, shapes, tmp_path):

    save_config(tiny_config(kind, "libra,pisa,iou_net"), tmp_path / "tiny.yaml")
    sizes = [
        f"dataloader.{x}.mapper.augmentations.0.short_edge_length=64" for x in ("train", "test")
    ]
    data = [f"data.train_json={shapes / 'train.json'}", f"data.val_json={shapes / 'val.json'}"]
    command = [
        "train",
        "--config-file",
        str(tmp_path / "tiny.yaml"),
        "train.init_checkpoint=",
        "--resume",
        *sizes,
        *data,
    ]
    for name, steps in [("whole", 4), ("halves", 2), ("halves", 4)]:
        assert (
            main([*command, f"train.output_dir={tmp_path / name}", f"train.max_iter={steps}"]) == 0
        )
    assert_same_weights(tmp_path / "whole", tmp_path / "halves")
    assert ("segm/AP" in runs.metrics(tmp_path / "whole")) == (kind == "mask_rcnn")


def test_a_loss_that_explodes_but_stays_finite_is_an_error(train, tmp_path, capsys):
    assert train(tmp_path, "optimizer.lr=30", "lr_multiplier.warmup_iters=0") == 1
    error = capsys.readouterr().err
    assert "diverged at step 2" in error
    assert "e+" in error
    assert "optimizer.lr" in error


@pytest.mark.parametrize("methods", ["zoom", "zoom,freeze"])
def test_no_full_size_image_leaves_the_loader(shapes, methods):
    cfg = tiny_config(methods=methods)
    cfg.data.train_json, cfg.train.init_checkpoint = str(shapes / "train.json"), ""
    cfg.dataloader.train.mapper.augmentations[0].short_edge_length = [32]
    data = set_up_training(cfg).splits.train
    batch = next(iter(build_trainer(cfg, build(cfg, "model"), data, 0).data_loader))
    images = {value.shape for item in batch for value in item.values() if torch.is_tensor(value)}
    assert images == ({(3, 32, 32)} if methods == "zoom" else set())
    assert sum(len(item["zoom_crops"][0]) for item in batch) == 4 * len(batch)
