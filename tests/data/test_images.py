import cv2
import numpy as np
import pytest
import torch
from PIL import Image

from iou_d2 import Predictor
from iou_d2.config import build, load_config
from iou_d2.data.images import read_header, read_image
from iou_d2.errors import UserError
from tests.support import runs


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".tif", ".webp"])
@pytest.mark.parametrize("orientation", [1, 3, 6, 8])
def test_exif_rotation(tmp_path, suffix, orientation):
    upright = np.zeros((20, 40, 3), np.uint8)
    upright[:10, :10] = 255
    exif = Image.Exif()
    exif[274] = orientation
    stored = np.rot90(upright, {1: 0, 3: 2, 6: 1, 8: 3}[orientation])
    Image.fromarray(stored).save(
        path := tmp_path / f"a{suffix}", exif=exif, quality=None if suffix == ".tif" else 100
    )
    assert read_header(path)[:2] == (20, 40)
    assert cv2.absdiff(read_image(path), upright).mean() < 3


def test_a_truncated_image_is_refused(tmp_path):
    whole = cv2.imencode(
        ".jpg", np.random.default_rng(0).integers(256, size=(64, 64, 3), dtype=np.uint8)
    )[1]
    (tmp_path / "a.jpg").write_bytes(whole.tobytes()[: len(whole) // 2])
    with pytest.raises(UserError, match=r"a\.jpg"):
        read_image(tmp_path / "a.jpg")


# Pixels


def by_pillow(convert):
    return lambda path, bgr: Image.fromarray(convert(bgr)).save(path)


def by_opencv(convert):
    return lambda path, bgr: cv2.imwrite(str(path), convert(bgr))


def with_alpha(image):
    return np.dstack([image, np.full(image.shape[:2], 9, image.dtype)])


CONTAINERS = {
    **{f"a.{x}": by_pillow(lambda bgr: bgr[..., ::-1]) for x in ("tga", "bmp", "ppm", "tif")},
    **{
        f"alpha.{x}": by_pillow(lambda bgr: with_alpha(bgr[..., ::-1]))
        for x in ("tga", "png", "tif")
    },
    **{f"16.{x}": by_opencv(lambda bgr: bgr * np.uint16(257)) for x in ("png", "tif", "ppm")},
    **{f"12.{x}": by_opencv(lambda bgr: bgr * np.uint16(16)) for x in ("png", "tif")},
    **{
        f"16 alpha.{x}": by_opencv(lambda bgr: with_alpha(bgr * np.uint16(257)))
        for x in ("png", "tif")
    },
    "8 in 16.png": by_opencv(lambda bgr: bgr.astype(np.uint16)),
    "float.tif": lambda path, bgr: cv2.imwrite(
        str(path), np.float32(bgr / 255), [cv2.IMWRITE_TIFF_COMPRESSION, 1]
    ),
    "grey float.tif": by_pillow(lambda bgr: np.float32(bgr[..., 0] / 255)),
    "grey float 255.tif": by_pillow(lambda bgr: np.float32(bgr[..., 0])),
    "grey 32.tif": by_pillow(lambda bgr: np.int32(bgr[..., 0])),
    "grey 16.png": by_pillow(lambda bgr: bgr[..., 0] * np.uint16(257)),
    "grey 16.pgm": by_opencv(lambda bgr: bgr[..., 0] * np.uint16(257)),
}


@pytest.mark.parametrize("name", CONTAINERS)
def test_a_picture_has_the_same_pixels_in_any_container(tmp_path, name):
    bgr = np.random.default_rng(0).integers(256, size=(20, 30, 3), dtype=np.uint8)
    CONTAINERS[name](tmp_path / name, bgr)
    assert (read_image(tmp_path / name) == (bgr[..., :1] if "grey" in name else bgr)).all()
    assert read_header(tmp_path / name) == (20, 30, not name.startswith("a"))


def test_the_scale_of_deep_images_is_the_data_sets_and_is_saved(train, content, shapes, tmp_path):
    for k, record in enumerate(content["images"]):
        image = cv2.imread(str(shapes / record["file_name"])) // (8 if k == 0 else 1)
        cv2.imwrite(str(tmp_path / record["file_name"]), image * np.uint16(16))
    data = runs.write(tmp_path / "a.json", content)
    assert train(tmp_path / "run", f"data.train_json={data}", f"data.val_json={data}") == 0
    dark = cv2.imread(str(shapes / "val_0001.png")) // 8
    predictor, cfg = Predictor(tmp_path / "run"), load_config(tmp_path / "run/config.yaml")
    wanted = predictor.prepare(dark)["image"]
    assert torch.equal(predictor.prepare(dark * np.uint16(16))["image"], wanted)
    assert torch.equal(next(iter(build(cfg, "dataloader.test")))[0]["image"], wanted)
