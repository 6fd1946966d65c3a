"""Image files, read the same way for checking, training, evaluation and prediction."""

import base64
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from PIL import ExifTags, Image, ImageOps

from ..errors import UserError
from ..files import read_json
from ..outputs import recorded

SUFFIXES = {
    *(
        ".avif",
        ".bmp",
        ".dib",
        ".gif",
        ".heic",
        ".heif",
        ".jfif",
        ".jp2",
        ".jpe",
        ".jpeg",
        ".jpg",
        ".mpo",
    ),
    *(".pbm", ".pgm", ".png", ".pnm", ".ppm", ".tga", ".tif", ".tiff", ".webp"),
}
# By NumPy dtype, the value that stands for white in images of more than 8 bits.
WhiteLevels = Mapping[str, float]

_ENDINGS = {"JPEG": b"\xff\xd9", "PNG": b"IEND\xaeB`\x82"}


class Header(NamedTuple):
    height: int
    width: int
    deep: bool  # more than 8 bits


@contextmanager
def _opened(path: str | Path) -> Iterator[Image.Image | None]:
    """None where Pillow cannot tell. OpenCV then has the last word."""
    try:
        image = Image.open(path)
    except (OSError, ValueError, Image.DecompressionBombError, Image.DecompressionBombWarning):
        yield None
    else:
        with image:
            yield image


def _is_deep_colour(image: Image.Image) -> bool:
    """Pillow would keep only the high byte of these."""
    codec, *_, settings = next(iter(getattr(image, "tile", [])), ("", None))
    return (
        image.mode not in ("I", "F")
        and ";" not in image.mode
        and (";16" in str(settings) or str(codec).startswith("ppm"))
    )


def read_pixels(path: str | Path) -> np.ndarray:
    """[H, W] or [H, W, 3] BGR at the file's own depth, turned upright by its EXIF tag."""
    try:
        with _opened(path) as image:
            # OpenCV is the faster on JPEG and PNG. Elsewhere it lacks formats, and mixes alpha in.
            if image and image.format not in ("JPEG", "MPO", "PNG") and not _is_deep_colour(image):
                upright = ImageOps.exif_transpose(image)
                if upright.mode[0] in "IF":
                    return np.asarray(upright)
                return cv2.cvtColor(np.asarray(upright.convert("RGB")), cv2.COLOR_RGB2BGR)
        content = _encoded(Path(path))
        flags = cv2.IMREAD_COLOR | cv2.IMREAD_ANYDEPTH
        pixels = cv2.imdecode(content, flags) if content.size else None
    except (OSError, ValueError, SyntaxError, cv2.error) as error:
        cause = getattr(error, "strerror", None) or getattr(error, "err", error)
        raise UserError(f"cannot read {path}: {cause}") from error
    if pixels is None and Path(path).suffix.lower() in (".heic", ".heif"):
        raise UserError(f"cannot read {path}: Pillow has no reader for HEIC, so convert it to JPEG")
    if pixels is None:
        raise UserError(f"cannot read {path}: not an image, or a damaged one")
    return pixels


def _encoded(path: Path) -> np.ndarray:
    """An image's bytes. A LabelMe file stands for the image that is embedded in it."""
    if path.suffix.lower() != ".json":
        return np.fromfile(path, np.uint8)
    document = read_json(path)
    embedded = document.get("imageData") if isinstance(document, dict) else None
    return np.frombuffer(base64.b64decode(str(embedded or "")), np.uint8)


def read_image(path: str | Path, white_levels: WhiteLevels | None = None) -> np.ndarray:
    """[H, W, 3] uint8 BGR."""
    return to_bgr(read_pixels(path), white_levels, str(path))


def white_level(pixels: np.ndarray, name: str) -> float:
    """The least of the usual full scales that holds these values."""
    low, high = float(pixels.min()), float(pixels.max())
    if not 0 <= low <= high < np.inf:
        raise UserError(f"{name} has values from {low:g} to {high:g}, but they must be 0 or more")
    if pixels.dtype.kind == "f" and high <= 1:
        return 1.0
    return float(next((4**k for k in range(4, 32) if high < 4**k), high + 1))


def to_bgr(pixels: np.ndarray, white_levels: WhiteLevels | None, name: str) -> np.ndarray:
    """[H, W, 3] uint8 from any depth, and from one to four channels of which alpha is dropped.

    A deep image is scaled by the level for its dtype, or by its own if that is higher or missing.
    """
    if pixels.ndim == 3:
        pixels = pixels[:, :, :3] if pixels.shape[2] > 2 else pixels[:, :, 0]
    if pixels.dtype != np.uint8:
        level = max(white_level(pixels, name), (white_levels or {}).get(pixels.dtype.name, 0))
        scaled = pixels.astype(np.float32)
        pixels = (scaled * 255 + 0.5 if level == 1 else scaled * (256 / level)).astype(np.uint8)
    if pixels.ndim == 2:
        return cv2.cvtColor(pixels, cv2.COLOR_GRAY2BGR)
    return np.ascontiguousarray(pixels)


def in_format(bgr: np.ndarray, input_format: str) -> np.ndarray:
    """In a model's colour order, and writable, as PyTorch wants it."""
    if input_format == "RGB":
        return cv2.cvtColor(bgr, cv2.COLOR_BGR2RGB)
    return np.require(bgr, requirements="W")


def read_header(path: str | Path) -> Header:
    """Raises if the file cannot be read. A whole, upright JPEG or PNG file is not decoded."""
    with _opened(path) as image, suppress(OSError, ValueError, SyntaxError):
        # PNG's own `getexif` would decode the pixels.
        if image and image.format in _ENDINGS:
            upright = Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1) == 1
            deep = image.mode[0] == "I" or _is_deep_colour(image)
            with Path(path).open("rb") as file:
                file.seek(-len(ending := _ENDINGS[image.format]), os.SEEK_END)
                if upright and file.read() == ending:
                    return Header(image.height, image.width, deep)
    pixels = read_pixels(path)
    return Header(pixels.shape[0], pixels.shape[1], pixels.dtype != np.uint8)


def is_exif_turned(path: Path) -> bool:
    """Whether turning the image upright swaps its width and height."""
    with _opened(path) as image:
        return image is not None and image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)


def decoded_bytes(path: str | Path) -> int:
    """Roughly what reading the file takes. A file that gives no size counts as huge."""
    with _opened(path) as image:
        return 3 * image.height * image.width if image else 2**31


def encode_image(image: np.ndarray, suffix: str = ".jpg") -> bytes:
    return cv2.imencode(suffix, image)[1].tobytes()


def walk(folder: Path) -> list[Path]:
    """The files in and below a folder, through links, but not hidden ones or our own outputs."""
    found: list[Path] = []
    seen, ours = set[str](), set[Path]()
    for parent, folders, names in os.walk(folder, followlinks=True, onerror=_refuse):
        if (real := os.path.realpath(parent)) in seen:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if name[0] != "." and name != "__MACOSX")
        here = Path(parent)
        # A folder of our outputs that is asked for itself is read, except for its drawings.
        written = [here / name for _, name, _ in recorded(here)]
        ours.update(filter(is_image, written) if here == folder else written)
        found += [here / name for name in sorted(names) if not name.startswith(".")]
    return [path for path in found if path not in ours]


def _refuse(error: OSError) -> None:
    raise UserError(f"cannot read {error.filename}: {error.strerror}")


def is_image(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES


def holds_an_image(path: Path) -> bool:
    """By its content, whatever it is called."""
    with _opened(path) as image:
        return image is not None


def find_files(sources: Iterable[Path]) -> list[Path]:
    """The given files, and those in the given folders and below them, each once."""
    found = []
    for source in sources:
        found += walk(source) if source.is_dir() else [source]
    return list(dict.fromkeys(found))
