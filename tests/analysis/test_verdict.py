import shlex

import pytest

from iou_d2.analysis.verdict import progress, verdict
from iou_d2.cli.main import main
from iou_d2.config import load_config
from tests.support import runs


@pytest.mark.parametrize(("last_losses", "converged"), [([1.0, 0.98], True), ([0.95, 0.93], False)])
def test_convergence(last_losses, converged):
    losses = [5, 3, 2, 1.2, 1.0, 1.0, *last_losses]
    history = [{"iteration": 10 * k, "total_loss": x} for k, x in enumerate(losses)]
    assert progress(history)["converged"] == converged


@pytest.mark.parametrize(("ap", "converged"), [(40.5, True), (43, False)])
def test_convergence_goes_by_ap_where_it_was_measured(ap, converged):
    history = [{"iteration": 10 * k + 9, "total_loss": 9 - k} for k in range(8)]
    history[5]["bbox/AP"], history[7]["bbox/AP"] = 40, ap
    assert progress(history)["converged"] == converged


@pytest.mark.parametrize(("ap", "command"), [(60, "train"), (99.5, "predict")])
def test_longer_training_is_advised_only_if_there_is_ap_to_gain(tmp_path, ap, command):
    numbers = {
        "metrics": {"this model": {"AP": ap}},
        "ap_lost": {"loose boxes": 100 - ap, "misses": 0},
        "suggested": {"threshold": 0.5, "precision": 90, "recall": 90},
        "converged": False,
        "convergence": "",
    }
    assert verdict(numbers, load_config("auto.py"), tmp_path)["command"].split()[1] == command


def test_the_verdicts_command_runs(train, tmp_path):
    assert (
        train(tmp_path / "a b", "train.report=True", "train.max_iter=16", "train.log_period=2") == 0
    )
    assert [x["iteration"] for x in runs.history(tmp_path / "a b") if "bbox/AP" in x] == [11, 15]
    numbers = runs.read(tmp_path / "a b/report.json")
    assert numbers["convergence"].startswith("AP changed")
    config = load_config(tmp_path / "a b/config.yaml")
    command = shlex.split(
        verdict(numbers | {"converged": False}, config, tmp_path / "a b")["command"]
    )
    assert command[:2] == ["iou-d2", "train"]
    assert main(command[1:]) == 0
