import pytest
import torch

from tests.support import runs
from tests.support.commands import refine

# Images and classes


def test_the_assumed_order_of_classes_is_printed_and_can_be_given(
    train, base_run, content, shapes, tmp_path, capsys
):
    torch.save({"model": runs.weights(base_run)}, bare := tmp_path / "bare.pth")
    for entry, key in [
        *((x, "id") for x in content["categories"]),
        *((x, "category_id") for x in content["annotations"]),
    ]:
        entry[key] = 4 - entry[key]
    settings = [
        "--eval-only",
        f"train.init_checkpoint={bare}",
        "data.train_json=",
        f"data.image_root={shapes}",
    ]
    settings.append(f"data.val_json={runs.write(tmp_path / 'val.json', content)}")
    assert train(tmp_path / "assumed", *settings) == 0
    assert "triangle, rectangle, ellipse" in capsys.readouterr().out
    assert train(tmp_path / "given", *settings, "data.classes=[ellipse,rectangle,triangle]") == 0
    assert runs.metrics(tmp_path / "given") == pytest.approx(runs.metrics(base_run))


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        ({"category_name": "whale"}, "it is a whale, but its category_id is that of"),
        ({"file_name": "val_0002.png"}, "but its image_id is that of val_0001.png"),
        ({"score": "high"}, "score"),
    ],
)
def test_results_whose_names_and_ids_disagree_are_refused(
    base_run, plus_run, shapes, tmp_path, capsys, edit, message
):
    given = runs.write(tmp_path / "a.json", [runs.results(base_run)[0] | edit])
    assert (
        refine(
            plus_run,
            given,
            tmp_path / "b.json",
            "--image-root",
            shapes,
            "--annotations",
            shapes / "val.json",
        )
        == 1
    )
    assert message in capsys.readouterr().err
