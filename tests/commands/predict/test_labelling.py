import csv
import shutil

import cv2
import numpy as np
import pytest

from iou_d2 import Predictor
from iou_d2.calibration import Rule
from iou_d2.data.sides import Sides
from iou_d2.engine.run_folder import RunFolder
from iou_d2.errors import UserError
from tests.support import oracles, runs
from tests.support.annotations import corners
from tests.support.commands import predict
from tests.support.exports import read

FORMATS = ["coco", "yolo", "voc", "labelme"]


@pytest.fixture(scope="module")
def photos(shapes, tmp_path_factory):
    folder = tmp_path_factory.mktemp("photos")
    for path in sorted(shapes.glob("train_*.png"))[:12]:
        shutil.copy(path, folder)
    return folder


def objects_in(folder, **settings):
    """By each image's name, the class, box and any mask of its objects."""
    splits = read(folder, **settings)
    return {
        record["file_name"].rpartition("/")[2]: [
            (data.categories[x["category_id"]]["name"], x["bbox"], x.get("segmentation"))
            for x in record["annotations"]
        ]
        for data in filter(None, (splits.train, splits.val))
        for record in data.records
    }


@pytest.mark.parametrize("run", ["plus_run", "zoom_run"])
@pytest.mark.parametrize("form", FORMATS)
def test_labels_count_only_once_they_are_accepted_or_reviewed(
    request, photos, tmp_path, monkeypatch, form, run
):
    run_dir = request.getfixturevalue(run)
    outputs = Predictor(run_dir)([cv2.imread(str(path)) for path in photos.iterdir()])
    scores = [output["instances"].scores for output in outputs]
    least = np.median(np.concatenate(scores)) + 1e-4
    threshold = np.median([x[x >= least].min() for x in scores if (x >= least).any()]) - 1e-4
    monkeypatch.setattr(Predictor, "rule_for", lambda *_: Rule(threshold=threshold))
    assert predict(run_dir, photos, tmp_path, "--labels", form, "--picture-thresh", least) == 0
    results = [x for x in runs.results(tmp_path) if x["accepted"] or x["score"] >= least]
    unsure = {x["file_name"] for x in results if not x["accepted"]}
    finished = {x["file_name"] for x in results} - unsure
    assert unsure
    assert finished
    order = list(csv.DictReader((tmp_path / "review_order.csv").read_text("utf-8-sig").split()))
    assert unsure <= {row["file_name"] for row in order}
    work = [float(row["expected_corrections"]) for row in order]
    assert work == sorted(work, reverse=True)

    assert objects_in(tmp_path).keys() == finished
    with pytest.raises(UserError, match="nobody has reviewed"):
        read(tmp_path / "review")
    (tmp_path / "review/UNREVIEWED").unlink()
    labels = objects_in(tmp_path)
    assert labels.keys() == {path.name for path in photos.iterdir()}
    for name, objects in labels.items():
        own = sorted(
            (x for x in results if x["file_name"] == name), key=lambda x: not x["accepted"]
        )
        for (label, box, mask), result in zip(objects, own, strict=True):
            assert label == result["category_name"]
            assert bool(mask) == (run == "zoom_run" and form != "voc")
            least = 0.4 if mask else 0.8 if form == "voc" else 0.99
            assert oracles.iou(corners(box), corners(result["bbox"])) > least


def test_a_label_file_that_someone_has_saved_is_used(zoom_run, photos, tmp_path):
    assert predict(zoom_run, photos, tmp_path, "--labels", "labelme") == 0
    saved = tmp_path / "review/train_0002.json"
    runs.write(saved, runs.read(saved) | {"version": "5.9.1"})
    assert objects_in(tmp_path).keys() == {"train_0002.png"}
    before = saved.read_bytes()
    assert predict(zoom_run, photos, tmp_path, "--labels", "labelme") == 1
    assert saved.read_bytes() == before


@pytest.mark.parametrize("run", ["base_run", "zoom_run"])
def test_raw_predictions_are_no_labels(request, run, photos, tmp_path):
    assert predict(request.getfixturevalue(run), photos, tmp_path, "--yolo") == 0
    with pytest.raises(UserError, match=r"data\.min_score"):
        read(tmp_path, image_root=str(photos), format="yolo")


@pytest.mark.parametrize("form", FORMATS)
def test_training_again_on_the_grown_folder_keeps_each_image_on_its_side(
    train, zoom_run, photos, shapes, tmp_path, form
):
    def label(images, name):
        assert predict(zoom_run, images, tmp_path / "data" / name, "--labels", form) == 0
        (tmp_path / "data" / name / "review/UNREVIEWED").unlink()
        data = ["data.train_json=", "data.val_json=", f"data.path={tmp_path / 'data'}"]
        start = [f"train.init_checkpoint={tmp_path / 'first'}"] if name == "second" else []
        assert train(tmp_path / name, *data, *start, "train.max_iter=1") == 0
        return Sides.load(RunFolder(tmp_path / name).sides)

    (more := tmp_path / "more").mkdir()
    for path in sorted(shapes.glob("train_*.png"))[12:36]:
        shutil.copy(path, more)
    first, second = label(photos, "first"), label(more, "second")
    assert first.train < second.train
    assert set() < first.val <= second.val
    assert len(objects_in(tmp_path / "data")) == 36


def test_the_stated_need_decides_what_is_accepted(zoom_run, calibrated, photos, tmp_path, capsys):
    def accepted(name, *options):
        assert predict(calibrated(zoom_run), photos, tmp_path / name, *options) == 0
        return sum(x["accepted"] for x in runs.results(tmp_path / name))

    assert accepted("strict", "--precision", 0.99) == 0
    assert "40 held-out images are too few" in capsys.readouterr().out
    assert accepted("guess", "--precision", 0.6, "--iou", 0.5, "--confidence", 0) > 5
    assert "As a best guess and no promise, 60% of the accepted" in capsys.readouterr().out
