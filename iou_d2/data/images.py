"""Image files, read the same way for training, evaluation and prediction."""

from collections.abc import Iterable
from pathlib import Path

import cv2
import numpy as np
from PIL import ExifTags, Image

from ..errors import UserError
from ..files import replacing

SUFFIXES = {".bmp", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}

# Unreadable files are reported by name here, so OpenCV's own warnings would only repeat that.
cv2.utils.logging.setLogLevel(cv2.utils.logging.LOG_LEVEL_SILENT)


def read_image(path: str | Path) -> np.ndarray:
    """[H, W, 3] uint8 BGR, turned upright by its EXIF tag, from any depth and channel count."""
    try:
        content = np.fromfile(path, np.uint8)
        image = cv2.imdecode(content, cv2.IMREAD_COLOR) if content.size else None
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from error
    except cv2.error as error:
        raise UserError(f"cannot read {path}: {error.err}") from error
    if image is None:
        raise UserError(f"cannot read {path}: not an image, or a damaged one")
    return image


def image_size(path: str | Path) -> tuple[int, int]:
    """The (height, width) of :func:`read_image`, from the header alone where that settles it."""
    try:
        with Image.open(path) as image:
            # PNG's own `getexif` would decode the pixels.
            if Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1) == 1:
                return image.height, image.width
    except (OSError, ValueError, Image.DecompressionBombError):
        pass  # the decoder has the last word, and names the cause
    height, width = read_image(path).shape[:2]
    return height, width


def write_image(path: Path, image: np.ndarray) -> None:
    with replacing(path) as file:
        file.write(cv2.imencode(path.suffix, image)[1].tobytes())


def find_images(sources: Iterable[Path]) -> list[Path]:
    """The given files, and the images in the given folders and below them, each once."""
    found: list[Path] = []
    for source in sources:
        if not source.is_dir():
            found.append(source)
            continue
        for path in sorted(source.rglob("*")):
            hidden = any(part.startswith(".") for part in path.relative_to(source).parts)
            if path.suffix.lower() in SUFFIXES and not hidden and not path.is_dir():
                found.append(path)
    return list(dict.fromkeys(found))
