import os
from collections import Counter

import cv2
import numpy as np
import pytest

from iou_d2.config import load_config
from iou_d2.data import likeness
from iou_d2.data.formats import find_labels
from iou_d2.data.sides import Sides
from iou_d2.data.splitting import folds
from tests.support.exports import LINE, pixels, read, write, yolo


def labelled(root, images, text=LINE):
    return write(root, yolo(*images, text=text) | images)


def photos(names):
    return dict.fromkeys(f"{name}.png" for name in names)


def clip(pattern, seed, length, step=5):
    """A camera that pans over one scene."""
    width = 96 + step * length
    scene = pixels(seed, (width, 96), (8, width // 12))
    return {pattern.format(seed, k): scene[:, step * k : step * k + 96] for k in range(length)}


@pytest.mark.parametrize(
    ("pattern", "step"),
    [
        ("clip{}_frame_{:06d}.png", 96),
        ("v{}_mp4-{}_jpg.rf.a1.png", 96),
        ("{}/{}.png", 12),
        ("{1}_cam{0}.png", 5),
    ],
)
def test_whole_clips_are_held_out(tmp_path, pattern, step):
    clips = [clip(pattern, seed, 11, step) for seed in range(7)]
    for frames in clips:
        labelled(tmp_path, frames)
    for seed in range(3):
        held = set(read(tmp_path, split_seed=seed).drawn)
        assert {len(held & frames.keys()) for frames in clips} == {0, 11}


def from_a_fixed_camera(count):
    images = {}
    for k in range(count):
        images[f"{k}.png"] = image = pixels("room")
        image[20:23, k // 2 : k // 2 + 3] = 255
    return images


@pytest.mark.parametrize("images", [clip("{1}.png", 0, 120), from_a_fixed_camera(120)])
def test_one_long_series_is_held_out_in_blocks(tmp_path, images):
    drawn = read(labelled(tmp_path, images)).drawn
    is_held = np.array([f"{k}.png" in drawn for k in range(120)])
    assert 8 <= is_held.sum() <= 36
    assert np.diff(is_held).sum() <= 4


def test_a_class_that_has_one_clip_is_on_both_sides(tmp_path):
    for label in range(5):
        labelled(tmp_path, clip("{}_{}.png", label, 32), LINE.replace("0 ", f"{label} ", 1))
    splits = read(tmp_path)
    assert min(splits.train.class_counts()[label] for label in range(5)) >= 16
    assert len(splits.val.class_counts()) > 1


@pytest.mark.parametrize("window", [1024, 32])
def test_turned_and_mirrored_copies_stay_together(tmp_path, monkeypatch, window):
    monkeypatch.setattr(likeness, "_WINDOW", window)
    rng, origins = np.random.default_rng(0), {}
    for k in range(30):
        image = pixels(k)
        for copy in (image, np.rot90(image), image[::-1, ::-1], cv2.resize(image, (60, 30))[::-1]):
            origins[name := f"{rng.bytes(5).hex()}.jpg"] = k
            labelled(tmp_path, {name: np.ascontiguousarray(copy)})
    for seed in range(3):
        held = Counter(origins[name] for name in read(tmp_path, split_seed=seed).drawn)
        assert set(held.values()) == {4}


@pytest.mark.parametrize("pattern", ["photo ({})", "2024{:04d}-gate", "IMG_{:04d}", "copy {}"])
def test_a_name_that_only_looks_like_a_copy_binds_nothing(tmp_path, pattern):
    names = [pattern.format(k) for k in range(60)]
    drawn = read(labelled(tmp_path, photos(names))).drawn
    is_held = np.array([f"{name}.png" in drawn for name in names])
    assert 4 <= is_held.sum() <= 18
    assert np.diff(is_held).sum() > 4


def test_an_image_keeps_its_side_as_the_folder_grows(tmp_path):
    before = read(labelled(tmp_path, photos(range(60)))).drawn
    after = read(labelled(tmp_path, photos(range(60, 150)))).drawn
    assert [name for name in after if int(name[:-4]) < 60] == before != after


def test_sides_outlast_new_names_and_pass_to_new_copies(tmp_path):
    first = read(labelled(tmp_path / "a", {f"{k}.png": pixels(k) for k in range(40)}))
    Sides().including(first.train, first.val).save(tmp_path / "split.json")
    images = {f"old{k}.png": pixels(k) for k in range(40)}
    images |= {f"flipped{k}.png": pixels(k)[::-1].copy() for k in range(40)}
    second = read(
        labelled(tmp_path / "b", images), Sides.load(tmp_path / "split.json"), split_seed=1
    )
    assert set(second.drawn) == {kind + name for name in first.drawn for kind in ("old", "flipped")}


@pytest.mark.parametrize("has_saved_sides", [True, False])
def test_fine_tuning_never_scores_what_the_weights_learnt(train, tmp_path, has_saved_sides):
    def held_out(run, *settings):
        data = ["data.train_json=", "data.val_json=", f"data.path={tmp_path / 'set'}"]
        assert train(tmp_path / run, *data, "train.max_iter=1", *settings) == 0
        return set(load_config(tmp_path / run / "config.yaml").data.val_images)

    labelled(tmp_path / "set", photos(range(20)))
    first = held_out("first")
    if not has_saved_sides:
        (tmp_path / "first/split.json").unlink()
    labelled(tmp_path / "set", photos(range(20, 40)))
    start = f"train.init_checkpoint={tmp_path / 'first/model_final.pth'}"
    second = held_out("second", start, "data.split_seed=5")
    assert second & photos(range(20)).keys() == first


def test_a_name_that_is_not_utf_8_can_be_drawn(tmp_path):
    names = [os.fsdecode(b"caf\xe9_%d.png" % k) for k in range(8)]
    images = {name: pixels(k) for k, name in enumerate(names)}
    assert set(read(labelled(tmp_path, images)).drawn) < set(names)


def test_folds_keep_clips_whole(tmp_path):
    for seed in range(3):
        labelled(tmp_path, clip("{}/{}.png", seed, 8))
    parts = folds(find_labels(tmp_path)[0].checked(), 3)
    assert sorted([record["name"][0] for record in part] for part in parts) == [
        8 * [x] for x in "012"
    ]
