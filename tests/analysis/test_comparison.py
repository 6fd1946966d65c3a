import statistics

import cv2

from iou_d2.cli.main import main
from iou_d2.engine import training
from tests.support import runs


def test_compare_shares_trainings_and_resumes(train, tmp_path, monkeypatch, capsys):
    trained, run_training = [], training.run_training

    def counting(cfg, resume):
        if len(trained) == 3 and not counting.interrupted:
            counting.interrupted = True
            raise KeyboardInterrupt
        trained.append(cfg.train.output_dir)
        return run_training(cfg, resume)

    counting.interrupted = False
    monkeypatch.setattr(training, "run_training", counting)
    sets = ["baseline", "soft_nms", "iou_net,freeze", "freeze,refine"]
    command = [
        "compare",
        *train.arguments("")[:2],
        "--output",
        str(tmp_path),
        *(f"--methods={x}" for x in sets),
    ]
    assert main([*command, "train.max_iter=30"]) == 130
    assert main([*command, "train.max_iter=30"]) == 0
    assert len(trained) == len(set(trained)) == 4  # a detector and an IoU head for each seed

    rows = runs.read(tmp_path / "comparison.json")["sets"]
    expected = [runs.metrics(x)["bbox/AP50"] for x in sorted(tmp_path.glob("runs/baseline/seed*"))]
    assert rows["baseline"]["AP50"] == expected
    assert expected[0] != expected[1]
    assert (
        f"| {statistics.mean(expected):.1f} "
        in (tmp_path / "comparison.md").read_text().splitlines()[2]
    )
    assert cv2.imread(str(tmp_path / "comparison.png")) is not None
    assert main([*command, "train.max_iter=5"]) == 1
    assert "train.max_iter: 30 -> 5" in capsys.readouterr().err


def test_compare_redoes_rows_whose_inputs_changed(train, content, shapes, tmp_path, capsys):
    val = runs.write(tmp_path / "val.json", content)
    command = ["compare", *train.arguments("")[:2], "--methods", "baseline", "--seeds", "0"]
    command += [
        "--output",
        str(tmp_path / "out"),
        f"data.val_json={val}",
        f"data.image_root={shapes}",
    ]
    printed = []
    for dropped in (0, 0, 1):
        runs.write(val, content | {"annotations": content["annotations"][dropped:]})
        assert main(command) == 0
        printed.append(capsys.readouterr().out)
    assert [("steps to go" in x, "Scoring" in x) for x in printed] == [
        (True, True),
        (False, False),
        (False, True),
    ]
