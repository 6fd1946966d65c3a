from iou_d2.cli.main import main
from tests.support.models import tiny_zoom_overrides


def test_the_demo_shows_the_default_recipe(tmp_path, capsys):
    (tmp_path / "data").mkdir()
    (mine := tmp_path / "data/train.json").write_text("mine")
    offline = [
        "model.backbone.bottom_up.name=test_convnext",
        "model.backbone.bottom_up.pretrained=False",
    ]
    sizes = ["--steps", "2", "--images", "16", *offline, *tiny_zoom_overrides()]
    assert main(["demo", "--output", str(tmp_path), *sizes]) == 0
    assert "this model" in capsys.readouterr().out
    assert (tmp_path / "run/report.html").is_file()
    assert mine.read_text() == "mine"
