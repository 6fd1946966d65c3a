import os
import shutil
import tracemalloc
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
import torch
from PIL import Image

from iou_d2 import Predictor
from iou_d2.cli.main import main
from iou_d2.commands.predict import Wanted, find_sources, job
from iou_d2.errors import UserError
from tests.support import runs
from tests.support.commands import predict
from tests.support.videos import make_video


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
    assert "1 of 6 files" in error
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


def test_what_cannot_be_drawn_or_written_loses_no_results(base_run, shapes, tmp_path, capsys):
    (photos := tmp_path / "photos").mkdir()
    shutil.copy(shapes / "val_0001.png", photos / "a.png")
    make_video(photos / "b.avi", range(2))
    # A file is in the place of the folder of pictures, and the second frame's text is not ours.
    (tmp_path / "out/labels").mkdir(parents=True)
    (tmp_path / "out/pictures").write_text("mine")
    (tmp_path / "out/labels/b_000001.txt").write_text("mine")
    assert predict(base_run, photos, tmp_path / "out", "--pictures", "--yolo") == 1
    error = capsys.readouterr().err
    assert all(name in error for name in ("a.jpg", "b.mp4", "b_000001.txt"))
    assert len(runs.read(tmp_path / "out/images.json")["images"]) == 3
    assert runs.results(tmp_path / "out")
    assert (tmp_path / "out/labels/b_000001.txt").read_text() == "mine"


def test_yolo_text_holds_the_results(base_run, image, tmp_path):
    cv2.imwrite(str(tmp_path / "classes.png"), image[:48])
    assert predict(base_run, tmp_path / "classes.png", tmp_path / "out", "--yolo") == 0
    found = Predictor(base_run)(image[:48])["instances"]
    corners = found.pred_boxes.tensor.numpy().reshape(-1, 2, 2) / [64, 48]
    columns = [found.pred_classes, corners.mean(1), corners[:, 1] - corners[:, 0], found.scores]
    written = np.loadtxt(tmp_path / "out/labels/classes_png.txt", ndmin=2)
    assert written == pytest.approx(np.column_stack(columns), abs=1e-5)
    assert (tmp_path / "out/labels/classes.txt").read_text() == "ellipse\nrectangle\ntriangle\n"


def test_every_frame_and_page_is_done_whatever_its_file_is_called(base_run, image, tmp_path):
    stem = os.fsdecode(b"caf\xe9")
    (photos := tmp_path / stem).mkdir()
    first, second = Image.fromarray(image), Image.fromarray(image[::-1])
    for suffix in (".gif", ".tif"):
        first.save(photos / f"{stem}{suffix}", save_all=True, append_images=[second])
    make_video(tmp_path / "a.avi", range(2)).rename(photos / f"{stem}.avi")
    output = photos / "out"
    assert predict(base_run, photos, output, "--pictures") == 0
    images = runs.read(output / "images.json")["images"]
    assert [x["frame"] for x in images if (photos / x["file_name"]).exists()] == [0, 1] * 3
    endings = {"_avi.mp4", "_gif.mp4", "_tif_000000.jpg", "_tif_000001.jpg"}
    assert {x.name.removeprefix(stem) for x in (output / "pictures").iterdir()} == endings


def test_batches_give_what_single_images_give(base_run, shapes, tmp_path, monkeypatch):
    predictor, sizes = Predictor(base_run), []
    (tmp_path / "broken.png").write_text("no image")
    photos = sorted(shapes.glob("val_*.png"))
    video = make_video(tmp_path / "a.avi", range(10))
    sources = find_sources([*photos[:3], tmp_path / "broken.png", video, *photos[3:5]])
    monkeypatch.setattr(predictor, "run", lambda x: sizes.append(len(x)) or predictor.trained(x))
    for device in ("cpu", "cuda"):  # only the size of a batch follows from this
        predictor.model = SimpleNamespace(device=torch.device(device))
        with pytest.raises(UserError, match="1 of 7 files"):
            job.predict(predictor, sources, tmp_path / device, Wanted())
    assert sizes == [1] * 15 + [3, 8, 2, 2]
    single, batched = (runs.results(tmp_path / device) for device in ("cpu", "cuda"))
    assert [x["image_id"] for x in single] == [x["image_id"] for x in batched]
    assert [x["score"] for x in single] == pytest.approx([x["score"] for x in batched], abs=1e-3)


def test_a_longer_video_needs_no_more_memory(base_run, tmp_path):
    predictor, peaks, size = Predictor(base_run, score_thresh=1.0), [], (240, 320)
    for count in (15, 15, 75):  # the first time also imports
        sources = find_sources([make_video(tmp_path / "a.avi", range(count), size)])
        tracemalloc.start()
        job.predict(predictor, sources, tmp_path / f"out{count}", Wanted(pictures=True))
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < peaks[1] + 10 * 3 * size[0] * size[1]
