import html.parser
import statistics

import cv2
import pytest
import runs
from models import tiny_zoom_overrides

from iou_d2.analysis import comparison
from iou_d2.cli.main import main

NAME = "<b>$x_1$"


class Page(html.parser.HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text, self.sources = set(), [], []
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.sources += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text.append(data)


@pytest.mark.parametrize("run", ["base_run", "iou_run", "plus_run"])
def test_the_report_agrees_with_the_evaluation(request, run, tmp_path):
    folder = request.getfixturevalue(run)
    assert main(["report", str(folder), "--output", str(tmp_path / "r.html")]) == 0
    numbers, metrics = runs.read(tmp_path / "r.json"), runs.metrics(folder)
    curve = numbers["ap_by_threshold"]["series"]["this model"]
    assert [statistics.mean(curve), curve[5]] == pytest.approx(
        [metrics["bbox/AP"], metrics["bbox/AP75"]]
    )
    assert numbers["ap_by_class"]["series"]["this model"][0] == pytest.approx(
        metrics["bbox/AP-ellipse"]
    )
    plain = runs.metrics(request.getfixturevalue("base_run"))["bbox/AP"]
    assert numbers["ap_by_step"]["series"]["repeated regression"][0] == pytest.approx(plain)
    recall = numbers["recall_by_threshold"]["series"]
    assert all(
        a >= b for kept in recall.values() for a, b in zip(recall["no NMS"], kept, strict=True)
    )
    assert (
        ("IoU-guided NMS" in recall)
        == ("gradient ascent" in numbers["ap_by_step"]["series"])
        == (run != "base_run")
    )
    assert "stage_histograms" not in numbers
    if run != "base_run":
        assert numbers["confidence"]["pearson"]["predicted IoU"] > 0.3


def test_the_page_is_self_contained_and_names_stay_text(train, base_run, shapes, tmp_path):
    content = runs.read(shapes / "val.json")
    content["categories"][0]["name"] = NAME
    data = [f"data.{x}_json={runs.write(tmp_path / 'a.json', content)}" for x in ("train", "val")]
    start = f"train.init_checkpoint={base_run / 'model_final.pth'}"
    assert (
        train(
            tmp_path / NAME,
            "--methods",
            "cascade,iou_net",
            start,
            f"data.image_root={shapes}",
            *data,
        )
        == 0
    )
    assert main(["report", str(tmp_path / NAME)]) == 0
    page = Page(tmp_path / NAME / "report.html")
    assert page.text.count(NAME) == 3  # the title, the heading and the class
    assert not page.tags & {"b", "script", "link"}
    assert len(page.sources) >= 7
    assert all(source.startswith("data:image/") for source in page.sources)
    assert len(runs.read(tmp_path / NAME / "report.json")["stage_histograms"]["series"]) == 3


def test_compare_shares_trainings_and_resumes(train, tmp_path, monkeypatch, capsys):
    trained, run_training = [], comparison.run_training

    def counting(cfg, resume):
        if len(trained) == 3 and not counting.interrupted:
            counting.interrupted = True
            raise KeyboardInterrupt
        trained.append(cfg.train.output_dir)
        return run_training(cfg, resume)

    counting.interrupted = False
    monkeypatch.setattr(comparison, "run_training", counting)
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
