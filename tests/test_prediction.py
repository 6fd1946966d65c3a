import shutil

import cv2
import numpy as np
import oracles
import pytest
import runs
import torch
from models import fields
from PIL import Image
from torch.testing import assert_close

from iou_d2 import Predictor
from iou_d2.cli.main import main
from iou_d2.errors import UserError


@pytest.fixture(scope="module")
def predictor(iou_run):
    return Predictor(iou_run)


def corners(box):
    return [box[0], box[1], box[0] + box[2], box[1] + box[3]]


def test_it_repeats_the_evaluation(predictor, iou_run, image):
    instances = predictor(image)["instances"]
    expected = [x for x in runs.results(iou_run) if x["image_id"] == 1]
    assert_close(instances.pred_boxes.tensor, torch.tensor([corners(x["bbox"]) for x in expected]))
    assert instances.pred_ious.tolist() == [x["pred_iou"] for x in expected]
    assert [predictor.category_ids[k] for k in instances.pred_classes] == [
        x["category_id"] for x in expected
    ]


def test_a_batch_equals_single_calls(predictor, image):
    images = [image, image[:40], image[:, ::-1]]
    for together, alone in zip(predictor(images), map(predictor, images), strict=True):
        assert_close(
            fields(together["instances"]), fields(alone["instances"]), rtol=1e-3, atol=1e-2
        )
    assert predictor([]) == []


def test_inference_mode(predictor, iou_run, image):
    with torch.inference_mode():
        got = Predictor(iou_run)(image)["instances"]
    assert_close(fields(got), fields(predictor(image)["instances"]))


def test_arrays_as_opencv_reads_them_unchanged(predictor, image):
    grey = cv2.cvtColor(image, cv2.COLOR_BGR2GRAY)
    pairs = [
        (grey, np.dstack([grey] * 3)),
        (np.dstack([image, grey]), image),
        (image * np.uint16(257), image),
        (image / 255, image),
    ]
    for odd, plain in pairs:
        assert_close(fields(predictor(odd)["instances"]), fields(predictor(plain)["instances"]))
    for wrong in (None, "a.png", image - 300.0, image.transpose(2, 0, 1)):
        with pytest.raises(UserError):
            predictor(wrong)


def test_predict_reads_every_kind_of_file_without_the_training_data(
    iou_run, image, tmp_path, capsys
):
    run = shutil.copytree(iou_run, tmp_path / "moved")
    (run / "config.yaml").write_text((run / "config.yaml").read_text().replace("shapes", "gone"))
    folder = tmp_path / "in put"
    (folder / "deep").mkdir(parents=True)
    cv2.imwrite(str(folder / "plain.png"), image)
    shutil.copy(folder / "plain.png", folder / "deep" / "ÉTÉ.PNG")
    cv2.imwrite(str(folder / "16bit.tif"), image * np.uint16(257))
    cv2.imwrite(str(folder / "alpha.png"), cv2.cvtColor(image, cv2.COLOR_BGR2BGRA))
    exif = Image.Exif()
    exif[274] = 6
    Image.fromarray(np.rot90(image[..., ::-1])).save(folder / "turned.png", exif=exif)
    (folder / "broken.jpg").write_text("no image")
    (folder / "notes.txt").write_text("not asked for")

    assert (
        main(["predict", str(run), str(folder), "--output", str(tmp_path / "out"), "--pictures"])
        == 1
    )
    error = capsys.readouterr().err
    assert "1 of 6 images" in error
    assert "broken.jpg" in error
    images = runs.read(tmp_path / "out" / "images.json")["images"]
    assert len(images) == 5
    expected = [(x["bbox"], x["category_id"]) for x in runs.results(iou_run) if x["image_id"] == 1]
    for entry in images:
        found = [x for x in runs.results(tmp_path / "out") if x["image_id"] == entry["id"]]
        assert [(x["bbox"], x["category_id"]) for x in found] == expected, entry
        assert (
            cv2.imread(
                str((tmp_path / "out/pictures" / entry["file_name"]).with_suffix(".jpg"))
            ).shape
            == image.shape
        )


def test_predict_does_not_write_over_a_run(iou_run, shapes):
    before = runs.contents(iou_run)
    assert (
        main(["predict", str(iou_run), str(shapes / "val_0001.png"), "--output", str(iou_run)]) == 1
    )
    assert runs.contents(iou_run) == before


def refine(run, boxes, shapes, output, *arguments):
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
        x.update(
            bbox=(x["bbox"] + rng.normal(0, 0.12, 4) * (x["bbox"][2:] * 2)).tolist(), note="mine"
        )
    loose["annotations"][0]["iscrowd"] = 1
    loose["annotations"][1]["bbox"][2] = 0
    given = runs.write(tmp_path / "loose.json", loose)
    assert refine(request.getfixturevalue(run), given, shapes, tmp_path / "out.json") == 0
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
    listed = [x["given_iou"] for x in runs.read(tmp_path / "out.loose.json")]
    assert listed == sorted(listed)
    assert len(listed) == 12
    assert cv2.imread(str(tmp_path / "out.loose.jpg")) is not None


def test_refine_finds_the_images_of_results(base_run, plus_run, shapes, tmp_path, capsys):
    assert (
        refine(plus_run, base_run / "coco_instances_results.json", shapes, tmp_path / "named.json")
        == 0
    )
    bare = runs.write(
        tmp_path / "bare.json",
        [{k: v for k, v in x.items() if k != "file_name"} for x in runs.results(base_run)],
    )
    # The training and validation files both have images 1 to 8.
    assert refine(plus_run, bare, shapes, tmp_path / "out.json") == 1
    assert "--annotations" in capsys.readouterr().err
    assert (
        refine(plus_run, bare, shapes, tmp_path / "out.json", "--annotations", shapes / "val.json")
        == 0
    )
    assert refine(plus_run, bare, shapes, tmp_path / "only.json", "--set", "data.train_json=") == 0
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
    assert refine(plus_run, given, shapes, tmp_path / "link.json") == 1
    assert refine(base_run, given, shapes, tmp_path / "out.json") == 1
    assert "IoU head" in capsys.readouterr().err
    assert runs.read(given) == runs.read(shapes / "val.json")


def test_predict_reads_a_video_frame_by_frame(base_run, shapes, tmp_path):
    frames = [cv2.imread(str(x)) for x in sorted(shapes.glob("val_*.png"))[:3]]
    video, size = tmp_path / "clip.avi", frames[0].shape[1::-1]
    writer = cv2.VideoWriter(str(video), cv2.VideoWriter.fourcc(*"MJPG"), 5, size)
    for frame in frames:
        writer.write(cv2.resize(frame, size))
    writer.release()
    output = tmp_path / "found"
    options = ["--output", output, "--yolo", "--pictures", "--score-thresh", 0.1]
    assert main(["predict", *map(str, [base_run, video, *options])]) == 0
    predictor, reader = Predictor(base_run, score_thresh=0.1), cv2.VideoCapture(str(video))
    for k in range(3):
        expected = predictor(reader.read()[1])["instances"].scores.tolist()
        assert expected
        scores = [x["score"] for x in runs.results(output) if x["frame"] == k]
        assert scores == pytest.approx(expected, abs=1e-4)
        assert len((output / f"labels/clip_{k:06d}.txt").read_text().splitlines()) == len(expected)
    assert cv2.VideoCapture(str(output / "pictures/clip.mp4")).get(cv2.CAP_PROP_FRAME_COUNT) == 3
