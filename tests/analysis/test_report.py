import statistics

import pytest

from iou_d2.cli.main import main
from tests.support import runs
from tests.support.pages import NAME, Page


@pytest.mark.parametrize("run", ["base_run", "iou_run", "plus_run"])
def test_the_report_agrees_with_the_evaluation(request, run, tmp_path):
    folder = request.getfixturevalue(run)
    assert main(["report", str(folder), "--papers", "--output", str(tmp_path / "r.html")]) == 0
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
        assert numbers["confidence_before_nms"]["pearson"]["predicted IoU"] > 0.3


def test_zooms_report_plots_its_predicted_iou_and_scores_the_detector_alone(
    zoom_run, base_run, shapes, tmp_path
):
    assert main(["report", str(zoom_run), "--output", str(tmp_path / "r.html")]) == 0
    numbers = runs.read(tmp_path / "r.json")
    assert numbers["metrics"]["without zoom"]["AP"] == pytest.approx(
        runs.metrics(base_run)["bbox/AP"]
    )
    predicted = {result["pred_iou"] for result in runs.results(zoom_run)}
    assert len(shown := numbers["confidence"]["series"]["predicted IoU"]) > 10
    assert all(min(abs(value - other) for other in predicted) < 1e-5 for value in shown)
    masks = runs.pycocotools_scores(shapes / "val.json", runs.results(zoom_run), "segm")
    assert numbers["mask_metrics"]["masks"]["AP"] == pytest.approx(100 * masks.stats[0])
    assert numbers["mask_metrics"]["area_error"] < 20
    assert any("90% intervals" in sentence for sentence in numbers["verdict"]["sentences"])
    assert "Before and after" in Page(tmp_path / "r.html").text
    assert "recall_by_threshold" not in numbers


def test_the_report_names_objects_that_are_too_small(base_run, tmp_path):
    shrunk = ["--set", "train.image_size=32", "--output", str(tmp_path / "r.html")]
    assert main(["report", str(base_run), *shrunk]) == 0
    said = runs.read(tmp_path / "r.json")["verdict"]
    assert any("too small for this run's scales" in sentence for sentence in said["sentences"])
    assert "train.image_size=64" in said["command"]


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
    assert main(["report", str(tmp_path / NAME), "--papers"]) == 0
    page = Page(tmp_path / NAME / "report.html")
    assert page.text.count(NAME) == 3  # the title, the heading and the class
    assert not page.tags & {"b", "script", "link"}
    assert len(page.sources) >= 7
    assert all(source.startswith("data:image/") for source in page.sources)
    assert len(runs.read(tmp_path / NAME / "report.json")["stage_histograms"]["series"]) == 3
