import shutil

import cv2
import numpy as np
import pytest
from PIL import Image

from iou_d2 import Predictor
from iou_d2.cli.main import main
from tests.support import runs
from tests.support.commands import predict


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


def test_predict_does_or_names_every_image(base_run, shapes, tmp_path, capsys):
    (photos := tmp_path / "photos").mkdir()
    (tmp_path / "more").mkdir()
    (photos / "linked").symlink_to(tmp_path / "more")
    (photos / "linked/loop").symlink_to(photos)
    names = ["a.jfif", "a.png", "linked/b.png", "no suffix"]
    for name in names:
        shutil.copy(shapes / "val_0001.png", photos / name)
    cv2.imwrite(str(photos / "thread.png"), np.zeros((1, 5000), np.uint8))
    for _ in range(2):
        assert predict(base_run, photos, photos / "found", "--pictures") == 1
        assert (
            sorted(x["file_name"] for x in runs.read(photos / "found/images.json")["images"])
            == names
        )
        assert "thread.png" in capsys.readouterr().err
    assert {x.name for x in photos.glob("found/pictures/*.jpg")} == {
        "a_jfif.jpg",
        "a_png.jpg",
        "no suffix.jpg",
    }
