import shutil

from iou_d2.cli.main import main
from iou_d2.outputs import owning
from tests.support import runs
from tests.support.commands import tree


def test_training_on_keeps_what_only_the_folder_has(train, content, shapes, tmp_path):
    assert train(tmp_path, "train.checkpointer.period=1") == 0
    final, best = ((tmp_path / f"model_{x}.pth").read_bytes() for x in ("final", "best"))
    shutil.copy(tmp_path / "model_final.pth", mine := tmp_path / "model_0000000.pth")
    del content["annotations"][0]
    other = [
        f"data.val_json={runs.write(tmp_path / 'other.json', content)}",
        f"data.image_root={shapes}",
    ]
    assert (
        train(tmp_path, "--resume", "train.max_iter=8", "train.checkpointer.period=1", *other) == 0
    )
    assert (tmp_path / "model_final.1.pth").read_bytes() == final == mine.read_bytes()
    assert (tmp_path / "model_best.1.pth").read_bytes() == best
    assert [x.name for x in sorted(tmp_path.glob("model_0*"))] == [mine.name, "model_0000006.pth"]


def test_an_evaluation_leaves_an_earlier_one_alone(train, base_run, tmp_path):
    command = ["--eval-only", f"train.init_checkpoint={base_run / 'model_final.pth'}"]
    assert train(tmp_path, *command) == 0
    before = tree(tmp_path)
    assert train(tmp_path, *command, "--methods", "soft_nms") == 0
    assert train(tmp_path) == 1
    assert before.items() < tree(tmp_path).items()


def test_one_job_at_a_time_owns_a_folder(train, tmp_path):
    with owning(tmp_path):
        process = runs.start("train_net.py", *train.arguments(tmp_path))
        assert "in use by another job" in process.communicate()[0]
    assert train(tmp_path) == 0


# Numbers


def test_an_evaluation_names_its_weights_and_never_takes_others(iou_run, shapes, tmp_path, capsys):
    run = shutil.copytree(iou_run, tmp_path / "run")
    command = ["train", "--config-file", str(run / "config.yaml"), "--eval-only"]
    assert main(command) == 0
    assert f"Scoring {run / 'model_final.pth'} on {shapes / 'val.json'}" in capsys.readouterr().out
    for path in run.glob("*.pth"):
        path.unlink()
    assert main(command) == 1
    assert "no checkpoint file" in capsys.readouterr().err
