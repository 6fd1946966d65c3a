import shutil
from collections import Counter
from pathlib import Path

import cv2
import numpy as np
import oracles
import pytest
import runs
import torch
from conftest import ZOOM_SETTINGS
from detectron2.structures import Boxes, Instances
from models import detections_of, make_batch, tiny_model
from test_analysis import NAME, Page
from test_prediction import corners
from torch.testing import assert_close

from iou_d2 import Predictor, Refiner
from iou_d2.cli.main import main
from iou_d2.commands import audit
from iou_d2.commands import refined_boxes as moves
from iou_d2.errors import UserError
from iou_d2.inference.moving import as_planes
from iou_d2.modeling import Rescoring, ZoomLessons
from iou_d2.modeling.boxes import widened
from iou_d2.modeling.zoom.lessons import augmented
from iou_d2.modeling.zoom.rescoring import Moved
from iou_d2.modeling.zoom.support import edge_support


@pytest.fixture(scope="module")
def refiner(refiner_run):
    return Refiner(refiner_run)


def loosened(content, noise, seed=0):
    rng = np.random.default_rng(seed)
    for x in content["annotations"]:
        x["bbox"] = (x["bbox"] + rng.normal(0, noise, 4) * (x["bbox"][2:] * 2)).tolist()
        del x["segmentation"]
    return content


def test_training_reports_the_recovery_of_loosened_boxes(refiner_run):
    last = runs.history(refiner_run)[-1]
    assert 0.68 < last["recovery/IoU_loosened"] < 0.8
    assert last["recovery/IoU_refined"] > last["recovery/IoU_loosened"] + 0.04


def test_zoom_tightens_a_frozen_detector(base_run, zoom_run):
    before = runs.weights(base_run)
    assert_close({name: runs.weights(zoom_run)[name] for name in before}, before, rtol=0, atol=0)
    assert runs.metrics(zoom_run)["bbox/AP75"] > runs.metrics(base_run)["bbox/AP75"]


def test_every_interface_looks_at_the_full_size_image(zoom_run, image, shapes, tmp_path):
    predictor, seen = Predictor(zoom_run), []
    predictor.model.zoom.register_forward_pre_hook(lambda _, x: seen.append(x[0]))
    found = predictor(image)["instances"]
    assert_close(seen[0], torch.from_numpy(image[..., ::-1].copy()).permute(2, 0, 1))
    assert (
        main(["predict", str(zoom_run), str(shapes / "val_0001.png"), "--output", str(tmp_path)])
        == 0
    )
    for folder in (zoom_run, tmp_path):
        boxes = [corners(x["bbox"]) for x in runs.results(folder) if x["image_id"] == 1]
        assert_close(torch.tensor(boxes), found.pred_boxes.tensor)


def test_masks_are_made_for_the_zoomed_boxes():
    model, batch, seen = tiny_model("mask_rcnn", "zoom"), make_batch(), []
    model.zoom.seen += 1
    model.zoom.met += 1
    model.zoom.network.edge_maps.bias.data[4:] = 1
    model.roi_heads.mask_pooler.register_forward_pre_hook(
        lambda _, x: seen.append(x[1][0].tensor.clone())
    )
    zoomed = detections_of(model, batch)[0]
    model.zoom = None
    detections_of(model, batch)
    assert_close(2 * seen[0], zoomed.pred_boxes.tensor)
    assert (seen[0][:, None] - seen[1]).abs().amax(2).min() > 0.1


def test_a_mirrored_crop_gets_mirrored_edges():
    crops = torch.zeros(40, 3, 16, 16)
    crops[:, :, 5:9, 4:7] = 200  # in a crop from -0.3 to 1.3
    crops, edges = augmented(crops, torch.tensor([[0.1, 0.2, 0.4, 0.6]] * 40))
    for crop, got in zip(crops, edges, strict=True):
        rows, columns = (crop[0] > crop[0].mean() + 20).nonzero().T
        cells = [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
        assert_close(got, torch.stack(cells) / 10 - 0.3)
    assert len(edges.unique(dim=0)) == 2


def test_lessons_favour_rare_classes_by_the_square_root():
    boxes, classes = (
        torch.tensor([[10.0, 10, 30, 30], [50, 50, 70, 70], [5, 5, 6, 90]]),
        torch.arange(3),
    )
    lessons = ZoomLessons(boxes_per_image=4000, stray_fraction=0)
    (lesson,) = lessons([(99, 99)], [boxes], [classes], torch.tensor([900.0, 100, 1]))
    assert (lesson.classes.bincount(minlength=3) / 4000).tolist() == pytest.approx(
        [0.25, 0.75, 0], abs=0.03
    )


def test_trust_counts_objects_and_not_repeats():
    zoom, corner = tiny_model(methods="zoom").zoom, 60 * torch.rand(70, 2)
    target = Instances((99, 99), gt_boxes=Boxes(torch.cat([corner, corner + 20], 1)))
    target.gt_classes = (torch.arange(70) < 6).long()
    for _ in range(3):
        zoom.losses([torch.zeros(3, 99, 99, dtype=torch.uint8)], [target])
    assert zoom.met.mean(1).tolist() == pytest.approx(
        [1 - np.exp(-1), 1 - np.exp(-6 / 64), 0], abs=0.08
    )


def test_rescoring_follows_its_formula():
    boxes = torch.tensor([[0.0, 0, 9, 9], [0, 0, 9, 8], [20, 20, 30, 30], [40, 40, 50, 50]])
    ious, probs, trust = torch.tensor([[0.5, 0.9, 0.8, 0], [0.9, 0.9, 0.05, 0], [1, 1, 0.5, 0]])
    scores = torch.tensor([0.8, 0.6, 0.7, 0.3])
    rows, got = Rescoring()(
        Moved(boxes, ious, ious, probs, trust, trust > 0), scores, torch.zeros(4).long()
    )
    odds = [1.5 * 1.5**4 / 0.3, 0.7 / 0.3 * ((0.8 / 0.6) ** 4 * 0.5) ** 0.5]
    wanted = [odds[0] / (1 + odds[0]) * 0.9**0.1, odds[1] / (1 + odds[1]) * 0.8**0.05, 0.3]
    assert (rows.tolist(), got.tolist()) == ([1, 2, 3], pytest.approx(wanted))


def test_rescoring_removes_duplicates_and_marks_down_neighbours():
    # Their IoUs with the first are 0.9, 0.7 and 0.4, and the last has another class.
    boxes = torch.tensor([[0.0, 0, 10, y] for y in (10, 9, 7, 4, 10)])
    scores, classes = torch.tensor([0.9, 0.8, 0.7, 0.6, 0.5]), torch.tensor([0, 0, 0, 0, 1])
    unseen = Moved(boxes, *torch.zeros(4, 5), torch.zeros(5, dtype=torch.bool))
    rows, got = tiny_model(methods="zoom").zoom.rescoring(unseen, scores, classes)
    assert (rows.tolist(), got.tolist()) == ([0, 3, 4, 2], pytest.approx([0.9, 0.6, 0.5, 0.21]))


def test_odd_boxes_have_defined_results(refiner, image):
    left = [[9, 9, 10, 10], [5, 5, 6.5, 60], [30, 30, 20, 20], [70, 70, 90, 90], [10, 10, 30, 30]]
    at_border = [[0, 0, 20, 20], [-30, 40, 100, 200], [1, 30, 63, 32.5]]
    result = refiner(image, left + at_border, ["ellipse"] * 4 + ["whale"] + ["triangle"] * 3)
    assert result.moved.tolist() == [False] * 5 + [True] * 3
    assert result.pred_boxes.tensor[:5].tolist() == left
    assert not result.pred_ious[:5].any()
    assert result.pred_boxes[5:].inside_box((65, 65)).all()
    assert result.pred_boxes[5:].nonempty().all()
    assert len(refiner(image, [], [])) == len(refiner(image, [], [], [])) == 0
    for boxes, classes in [([[0, 0, 9]], [0]), ([[0, 0, 9, np.nan]], [0]), ([[0, 0, 9, 9]], [3])]:
        with pytest.raises(UserError):
            refiner(image, boxes, classes)


def test_memory_does_not_follow_the_boxes_or_the_image(refiner):
    image = np.zeros((3000, 3000, 3), np.uint8)
    with runs.LargestTensor() as largest:
        refiner(image, [[0, 0, 3000, 3000]] + [[10, 10, 40, 40]] * 2000, [0] * 2001)
    assert largest.bytes < 2**22


def test_a_refiner_from_a_detectors_run_builds_no_detector(zoom_run, image):
    alone, whole = Refiner(zoom_run), Predictor(zoom_run)
    assert {name.partition(".")[0] for name in alone.model.state_dict()} == {"zoom"}
    assert_close(
        *(x.refine(image, [[5, 5, 30, 28]], [1]).pred_boxes.tensor for x in (alone, whole))
    )


def refine(run, boxes, output, *arguments):
    return main(["refine", str(run), str(boxes), "--output", str(output), *map(str, arguments)])


def test_refine_rescores_and_prints_what_it_gained(refiner_run, shapes, tmp_path, capsys):
    rows = [
        {key: x[key] for key in ("image_id", "category_id", "bbox")} | {"score": 0.5}
        for seed in (0, 1)
        for x in loosened(runs.read(shapes / "val.json"), 0.08, seed)["annotations"]
    ]
    given, labels = runs.write(tmp_path / "a.json", rows), ["--annotations", shapes / "val.json"]
    assert (
        refine(
            refiner_run, given, tmp_path / "b.json", "--rescore", "--image-root", shapes, *labels
        )
        == 0
    )
    refined, printed = runs.read(tmp_path / "b.json"), capsys.readouterr().out
    before, after = (
        100 * runs.pycocotools_scores(shapes / "val.json", x).stats[0] for x in (rows, refined)
    )
    assert f"before AP {before:.2f}" in printed
    assert f"after  AP {after:.2f}" in printed
    assert after > before + 5
    assert len(refined) < 0.75 * len(rows)
    assert "worse" not in printed

    assert refine(refiner_run, shapes / "val.json", tmp_path / "c.json", *labels) == 0
    assert "made these boxes worse" in capsys.readouterr().out


@torch.no_grad()
def test_labels_have_more_support_than_loose_boxes_and_a_mirror_changes_nothing(
    refiner_run, shapes
):
    zoom, content = Refiner(refiner_run).model.zoom, runs.read(shapes / "val.json")
    ids, ratios = [x["id"] for x in content["categories"]], []
    for entry in content["images"]:
        objects = [x for x in content["annotations"] if x["image_id"] == entry["id"]]
        boxes = torch.tensor([corners(x["bbox"]) for x in objects], dtype=torch.float32)
        classes = torch.tensor([ids.index(x["category_id"]) for x in objects])
        image = as_planes(cv2.imread(str(shapes / entry["file_name"])), "RGB")
        support = edge_support(zoom, image, boxes, classes)
        mirrored = torch.tensor([64, 0, 64, 0]) + boxes[:, [2, 1, 0, 3]] * torch.tensor(
            [-1, 1, -1, 1]
        )
        assert edge_support(zoom, image.flip(2), mirrored, classes) == pytest.approx(
            support, abs=1e-3
        )
        ratios += (support / edge_support(zoom, image, widened(boxes, 0.15), classes)).tolist()
    assert np.median(ratios) > 1.5


def test_close_ups_read_each_image_once_and_keep_their_order(tmp_path, monkeypatch):
    reads = []
    monkeypatch.setattr(moves, "read_image", lambda x, _: reads.append(x) or cv2.imread(str(x)))
    for grey in (50, 90):
        cv2.imwrite(str(tmp_path / f"{grey}.png"), np.full((99, 99, 3), grey, np.uint8))
    box = [30, 30, 60, 60]
    listed = [moves.Move(tmp_path / f"{x}.png", None, box, box, 0, 0) for x in (90, 50, 90)]
    assert [x[120, 120, 0] for x in moves.close_ups(listed, None)] == [90, 50, 90]
    assert len(reads) == 2


def test_audit_judges_each_image_by_a_model_that_did_not_see_it(shapes, tmp_path, monkeypatch):
    judged = []
    monkeypatch.setattr(audit, "_trained", lambda x, *_: {Path(y["file_name"]) for y in x.records})
    monkeypatch.setattr(audit, "_judge", lambda seen, x, *_: judged.append((x, x in seen)) or [])
    content = runs.read(shapes / "train.json")
    for count in (2, 3, 10):
        images = content["images"][:count]
        boxes = [x for x in content["annotations"] if x["image_id"] in {y["id"] for y in images}]
        given = runs.write(tmp_path / "a.json", content | {"images": images, "annotations": boxes})
        judged.clear()
        places = ["--image-root", str(shapes), "--output", str(tmp_path / str(count))]
        assert main(["audit", str(given), *places]) == 0
        assert sorted(judged) == [(shapes / x["file_name"], False) for x in images]


def test_audit_finds_loose_labels_and_corrects_only_those(shapes, tmp_path, capsys):
    data, truth = shutil.copytree(shapes, tmp_path / "data"), runs.read(shapes / "train.json")
    content = runs.read(shapes / "train.json")
    content["categories"][0]["name"] = NAME
    spoilt = content["annotations"][::12]
    for x in spoilt:
        left, top, width, height = x["bbox"]
        x["bbox"] = [left - 0.2 * width, top - 0.2 * height, 1.25 * width, 1.25 * height]
    given = runs.write(data / "train.json", content)
    command = [
        "audit",
        str(given),
        "--output",
        str(tmp_path / "out"),
        "--flag-above",
        "0.1",
        *ZOOM_SETTINGS,
    ]
    assert main(command) == 0
    assert runs.read(given) == content

    rows = runs.read(tmp_path / "out/audit.json")
    ids = {x["id"] for x in spoilt}
    assert len(ids & {x["id"] for x in rows[: 2 * len(ids)]}) > len(ids) / 2
    corrected = runs.read(tmp_path / "out/corrected/train.json")["annotations"]
    changed = {x["id"] for x, y in zip(corrected, content["annotations"], strict=True) if x != y}
    assert changed == {x["id"] for x in rows if x["flagged"]}
    assert changed == {x["id"] for x in rows if x["looseness"] > 0.1 > x["support"]}
    gains = [
        oracles.iou(corners(new["bbox"]), corners(true["bbox"]))
        - oracles.iou(corners(old["bbox"]), corners(true["bbox"]))
        for new, old, true in zip(
            corrected, content["annotations"], truth["annotations"], strict=True
        )
        if new["id"] in ids & changed
    ]
    assert np.mean(gains) > 0.05

    taught = [
        {x["file_name"] for x in runs.read(path)["images"]}
        for path in tmp_path.glob("out/models/*.json")
    ]
    assert len(taught) == 3
    assert list(Counter(x for files in taught for x in files).values()) == [2] * 64
    page = Page(tmp_path / "out/audit.html")
    assert not page.tags & {"b", "script"}
    assert any(NAME in text for text in page.text)
    capsys.readouterr()
    assert main(command) == 0
    assert "steps to go" not in capsys.readouterr().out
