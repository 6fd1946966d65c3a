import pytest

from iou_d2.cli.main import main
from tests.support import runs
from tests.support.commands import predict, tree

# Files


@pytest.mark.parametrize(
    ("command", "name"),
    [
        *(
            ("predict", x)
            for x in (
                "images.json",
                "coco_instances_results.json",
                "pictures/val_0001.jpg",
                "labels/val_0001.txt",
            )
        ),
        *(("refine", x) for x in ("a.json", "a.loose.json", "a.loose.jpg")),
        *(("report", x) for x in ("a.html", "a.json")),
        *(("audit", x) for x in ("audit.html", "corrected/val.json")),
        *(("compare", x) for x in ("settings.json", "comparison.md")),
        *(
            ("train", x)
            for x in (
                "config.yaml",
                "metrics.json",
                "coco_instances_results.json",
                "model_best.pth",
            )
        ),
        ("export", "a.onnx"),
    ],
)
def test_no_command_replaces_a_file_that_it_did_not_write(
    train, plus_run, shapes, tmp_path, capsys, command, name
):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("mine")
    arguments = {
        "predict": [
            plus_run,
            shapes / "val_0001.png",
            "--pictures",
            "--yolo",
            "--output",
            tmp_path,
        ],
        "refine": [plus_run, shapes / "val.json", "--output", tmp_path / "a.json"],
        "report": [plus_run, "--output", tmp_path / "a.html"],
        "audit": [shapes / "val.json", "--output", tmp_path],
        "compare": [*train.arguments("")[:2], "--methods", "baseline", "--output", tmp_path],
        "train": train.arguments(tmp_path, "--resume"),
        "export": [plus_run, "--output", tmp_path / "a.onnx"],
    }
    assert main([command, *map(str, arguments[command])]) == 1
    assert name.rpartition("/")[2] in capsys.readouterr().err
    assert tree(tmp_path) == {tmp_path / name: b"mine"}


def test_an_earlier_result_is_kept_and_an_edited_one_is_not_ours(base_run, shapes, tmp_path):
    assert predict(base_run, shapes / "val_0001.png", tmp_path) == 0
    first = runs.results(tmp_path)
    for _ in range(2):
        assert predict(base_run, shapes / "val_0002.png", tmp_path) == 0
    assert [runs.read(x) for x in tmp_path.glob("coco_instances_results.*.json")] == [first]
    runs.write(tmp_path / "coco_instances_results.json", [])
    assert predict(base_run, shapes / "val_0002.png", tmp_path) == 1
