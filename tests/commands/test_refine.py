import re
import shutil

import cv2
import numpy as np
import pycocotools.mask as rle
import pytest

from iou_d2.cli.main import main
from tests.support import oracles, runs
from tests.support.annotations import corners
from tests.support.commands import refine
from tests.support.exports import LINE, advice, coco, labelme, read, shape, write, yolo

CLASSES = ["ellipse", "rectangle", "triangle"]


def refine_with_head(run, boxes, shapes, output, *arguments):
    return main(
        [
            "refine",
            str(run),
            str(boxes),
            "--image-root",
            str(shapes),
            "--output",
            str(output),
            *map(str, arguments),
        ]
    )


@pytest.mark.parametrize("run", ["iou_run", "plus_run"])
def test_refine_recovers_loosened_annotations(request, run, shapes, tmp_path):
    truth, loose = runs.read(shapes / "val.json"), runs.read(shapes / "val.json")
    rng = np.random.default_rng(0)
    for x in loose["annotations"]:
        del x["segmentation"], x["area"]
        x.update(
            bbox=(x["bbox"] + rng.normal(0, 0.12, 4) * (x["bbox"][2:] * 2)).tolist(), note="mine"
        )
    loose["annotations"][0]["iscrowd"] = 1
    loose["annotations"][1]["bbox"][2] = 0
    given = runs.write(tmp_path / "loose.json", loose)
    assert refine_with_head(request.getfixturevalue(run), given, shapes, tmp_path / "out.json") == 0
    assert runs.read(given) == loose
    refined = runs.read(tmp_path / "out.json")
    before, after = (
        np.mean(
            [
                oracles.iou(corners(a["bbox"]), corners(b["bbox"]))
                for a, b in zip(x["annotations"], truth["annotations"], strict=True)
            ]
        )
        for x in (loose, refined)
    )
    assert after > before + 0.02
    for new, old in zip(refined["annotations"][2:], loose["annotations"][2:], strict=True):
        assert 0 < new.pop("pred_iou") <= 1
        new["bbox"] = old["bbox"]
    assert refined == loose
    listed = [x["looseness"] for x in runs.read(tmp_path / "out.loose.json")]
    assert listed == sorted(listed, reverse=True)
    assert len(listed) == 12
    assert cv2.imread(str(tmp_path / "out.loose.jpg")) is not None


def test_refine_finds_the_images_of_results(base_run, plus_run, shapes, tmp_path, capsys):
    assert (
        refine_with_head(
            plus_run, base_run / "coco_instances_results.json", shapes, tmp_path / "named.json"
        )
        == 0
    )
    bare = runs.write(
        tmp_path / "bare.json",
        [{k: v for k, v in x.items() if k != "file_name"} for x in runs.results(base_run)],
    )
    # The training and validation files both have images 1 to 8.
    assert refine_with_head(plus_run, bare, shapes, tmp_path / "out.json") == 1
    assert "--annotations" in capsys.readouterr().err
    assert (
        refine_with_head(
            plus_run, bare, shapes, tmp_path / "out.json", "--annotations", shapes / "val.json"
        )
        == 0
    )
    assert (
        refine_with_head(
            plus_run, bare, shapes, tmp_path / "only.json", "--set", "data.train_json="
        )
        == 0
    )
    boxes = [
        [x["bbox"] for x in runs.read(tmp_path / f"{name}.json")]
        for name in ("named", "out", "only")
    ]
    assert boxes[0] == boxes[1] == boxes[2] != [x["bbox"] for x in runs.read(bare)]


def test_refine_refuses_to_overwrite_and_needs_an_iou_head(
    base_run, plus_run, shapes, tmp_path, capsys
):
    given = shutil.copy(shapes / "val.json", tmp_path)
    (tmp_path / "link.json").symlink_to(given)
    assert refine_with_head(plus_run, given, shapes, tmp_path / "link.json") == 1
    assert refine_with_head(base_run, given, shapes, tmp_path / "out.json") == 1
    assert "IoU head" in capsys.readouterr().err
    assert runs.read(given) == runs.read(shapes / "val.json")


def test_results_are_refined_as_their_own_classes(
    base_run, plus_run, content, shapes, tmp_path, capsys
):
    rows = runs.results(base_run)
    turned = [x | {"category_id": x["category_id"] % 3 + 1} for x in rows]
    for name, given in (("a", rows), ("b", turned)):
        assert (
            refine(
                plus_run,
                runs.write(tmp_path / f"{name}.json", given),
                tmp_path / f"{name}2.json",
                "--image-root",
                shapes,
            )
            == 0
        )
    assert [x["bbox"] for x in runs.read(tmp_path / "a2.json")] == [
        x["bbox"] for x in runs.read(tmp_path / "b2.json")
    ]

    for category in content["categories"]:
        category["id"] = category["id"] % 3 + 1
    bare = runs.write(tmp_path / "c.json", [x | {"category_name": None} for x in turned])
    val = f"data.val_json={runs.write(tmp_path / 'val.json', content)}"
    assert refine(plus_run, bare, tmp_path / "c2.json", "--image-root", shapes, "--set", val) == 1
    assert "leaves their meaning open" in capsys.readouterr().err


def loosened(content, noise, seed=0):
    rng = np.random.default_rng(seed)
    for x in content["annotations"]:
        x["bbox"] = (x["bbox"] + rng.normal(0, noise, 4) * (x["bbox"][2:] * 2)).tolist()
        del x["segmentation"]
    return content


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


SCORED = coco("a.png", label="ellipse", score=0.9)


@pytest.mark.parametrize(
    "files",
    [
        yolo("images/a.png", text=f"{LINE} 0.9")
        | {"data.yaml": "train: images\nval: images\nnames: [ellipse]"},
        {"a.png": None, "train.json": SCORED, "val.json": SCORED},
    ],
)
def test_a_box_in_two_splits_is_not_its_own_duplicate(refiner_run, tmp_path, capsys, files):
    assert refine(refiner_run, write(tmp_path / "data", files), tmp_path / "out", "--rescore") == 0
    assert "removed 0 duplicates" in capsys.readouterr().out
    written = [path for path in tmp_path.glob("out/**/*.*") if path.stem in ("a", "train", "val")]
    assert written
    assert all(re.search(r"^0 0\.|bbox", path.read_text()) for path in written)


def test_refine_takes_the_advice_on_several_formats(refiner_run, tmp_path, capsys):
    files = yolo("a.png") | {"classes.txt": "ellipse", "c.json": coco("a.png", label="ellipse")}
    data = write(tmp_path / "data", files)
    assert refine(refiner_run, data, tmp_path / "out") == 1
    assert refine(refiner_run, data, tmp_path / "b.json", advice(capsys.readouterr().err)) == 0
    assert 0 <= runs.read(tmp_path / "b.loose.json")[0]["support"] <= 1
    assert refine(refiner_run, data, tmp_path / "out", "--set", "data.format=yolo") == 0
    assert (tmp_path / "out/a.txt").read_text() != LINE


def test_unnamed_classes_can_be_named_in_either_advised_way(refiner_run, tmp_path, capsys):
    data = write(tmp_path / "data", yolo("images/a.png") | {"data.yaml": "names: [ellipse]"})
    given = write(tmp_path / "given", {"a.txt": f"{LINE} 0.9"})
    command = [refiner_run, given, tmp_path / "out", "--image-root", data]
    assert refine(*command) == 1
    assert "Add a classes.txt, or give its data.yaml with --annotations" in capsys.readouterr().err
    assert refine(*command, "--annotations", data / "data.yaml") == 0
    write(given, {"classes.txt": "ellipse"})
    assert refine(*command) == 0


def labels_of_one_image(form, image, labels, has_polygons):
    """A box or a polygon that is too large, for each label."""
    shapes = [np.reshape(x["segmentation"], (-1, 2)) for x in labels]
    shapes = [(1.15 * (points - points.mean(0)) + points.mean(0)).clip(0, 64) for points in shapes]
    bounds = [np.stack([points.min(0), points.max(0)]) for points in shapes]
    names = [CLASSES[x["category_id"] - 1] for x in labels]
    if form == "labelme":
        kind, shapes = ("polygon", shapes) if has_polygons else ("rectangle", bounds)
        items = [shape(kind, x.tolist(), name) for x, name in zip(shapes, names, strict=True)]
        return {"a.png": image, "a.json": labelme("a.png", *items, imageHeight=64, imageWidth=64)}
    if form == "yolo":
        rows = shapes if has_polygons else [np.stack([x.mean(0), x[1] - x[0]]) for x in bounds]
        lines = [
            " ".join(map(str, [CLASSES.index(name), *row.ravel() / 64]))
            for row, name in zip(rows, names, strict=True)
        ]
        return {"a.png": image, "a.txt": "\n".join(lines), "classes.txt": "\n".join(CLASSES)}
    annotations = [
        x | {"bbox": [*low, *(high - low)], "segmentation": [points.ravel().tolist()]}
        for x, (low, high), points in zip(labels, bounds, shapes, strict=True)
    ]
    if not has_polygons:
        annotations = [x | {"segmentation": []} for x in annotations]
    categories = [{"id": k, "name": name} for k, name in enumerate(CLASSES, 1)]
    content = coco("a.png") | {"annotations": annotations, "categories": categories}
    return {"a.png": image, "a.json": content}


@pytest.mark.parametrize("has_polygons", [False, True])
@pytest.mark.parametrize("form", ["coco", "yolo", "labelme"])
def test_refine_gives_tight_polygons(refiner_run, image, content, tmp_path, form, has_polygons):
    labels = [x for x in content["annotations"] if x["image_id"] == 1]
    data = write(tmp_path / "data", labels_of_one_image(form, image, labels, has_polygons))
    (output := tmp_path / "out").mkdir()
    assert refine(refiner_run, data, output / "a.json" if form == "coco" else output) == 0
    refined = read(output, image_root=str(data)).train.objects()
    ious = []
    for new, true in zip(refined, labels, strict=True):
        ours, theirs = (rle.merge(rle.frPyObjects(x["segmentation"], 64, 64)) for x in (new, true))
        assert new["bbox"] == pytest.approx(rle.toBbox(ours), abs=1)
        assert new["area"] == pytest.approx(rle.area(ours), rel=0.05) or form != "coco"
        ious.append(rle.iou([ours], [theirs], [0]))
    assert np.mean(ious) > 0.8  # the given polygons have 0.76


def test_a_refiner_without_masks_moves_no_box_away_from_its_polygon(
    plus_run, shapes, tmp_path, capsys
):
    assert refine(plus_run, shapes / "val.json", tmp_path / "a.json") == 0
    new, old = (runs.read(x)["annotations"] for x in (tmp_path / "a.json", shapes / "val.json"))
    # An upright rectangle's polygon only restates its box, and moves with it.
    assert [x for x in new if x["category_id"] != 2] == [x for x in old if x["category_id"] != 2]
    assert "To tighten masks" in capsys.readouterr().out
