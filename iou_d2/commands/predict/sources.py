"""Finds the input files, and goes through the images that each holds."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import cv2
import numpy as np
from PIL import ExifTags, Image, ImageOps, ImageSequence

from ...data.images import (
    WhiteLevels,
    decoded_bytes,
    find_files,
    holds_an_image,
    is_image,
    read_image,
    to_bgr,
)
from ...errors import UserError, listing
from ...files import absolute
from .frames import Frame, Source

logger = logging.getLogger(__name__)

VIDEO_SUFFIXES = {
    *(".3gp", ".asf", ".avi", ".flv", ".m2ts", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg"),
    *(".mts", ".mxf", ".ogv", ".ts", ".webm", ".wmv"),
}
# The further images in other formats are no pictures of their own: a phone's depth map, layers.
_ANIMATED_FORMATS = ("AVIF", "GIF", "PNG", "WEBP")
# Browsers show a frame that asks for no more than the first time for the second.
_TOO_SHORT_MS, _USUAL_MS = 10, 100
# The bits of a TIFF's NewSubfileType that mark a smaller copy of a page, or its mask.
_NOT_A_PAGE = 0b101
# Pillow lets many kinds of error out of a damaged file.
_DAMAGE = (OSError, ValueError, SyntaxError, EOFError, LookupError, TypeError, cv2.error)


def find_sources(given: list[Path]) -> list[Source]:
    """The given files, and the images and videos in the given folders, each once."""
    files, named = find_files(given), set(given)
    wanted = [x for x in files if x in named or is_image(x) or _is_video(x) or holds_an_image(x)]
    if others := sorted(set(files) - set(wanted)):
        logger.info(
            f"Left out {len(others)} files that are no images or videos:{listing(others, 5)}"
        )
    if not wanted:
        raise UserError(f"there are no images or videos in {', '.join(map(str, given))}")
    paths = dict.fromkeys(absolute(path) for path in wanted)
    return [_source(path) for path in paths]


def _is_video(path: Path) -> bool:
    if path.suffix.lower() in (".ts", ".mts"):  # which TypeScript uses too
        with suppress(OSError), path.open("rb") as file:
            return b"\0" in file.read(4096)
    return path.suffix.lower() in VIDEO_SUFFIXES


def _source(path: Path) -> Source:
    if _is_video(path):
        return Source(path, "video")
    try:
        image: Any = Image.open(path)
    except (*_DAMAGE, Image.DecompressionBombError):  # reading it as a still tells the cause
        return Source(path, "still")
    source = Source(path, "pages" if image.format == "TIFF" else "animation")
    with image, suppress(*_DAMAGE):  # a file whose second image is damaged has several
        if image.format == "TIFF":
            has_several = sum(map(_is_a_page, ImageSequence.Iterator(image))) > 1
        else:
            has_several = image.format in _ANIMATED_FORMATS and image.is_animated
        if not has_several:
            return Source(path, "still")
    return source


def _is_a_page(image: Any) -> bool:
    return not image.tag_v2.get(ExifTags.Base.NewSubfileType, 0) & _NOT_A_PAGE


def frames_of(sources: Iterable[Source], white_levels: WhiteLevels | None) -> Iterator[Frame]:
    """A file that is damaged ends with a frame that cannot be read."""
    for source in sources:
        try:
            if source.kind == "still":
                read = partial(read_image, source.path, white_levels)
                yield Frame(source, read, decoded_bytes(source.path))
            elif source.kind == "video":
                from .video import read_video  # FFmpeg takes a while to load

                yield from read_video(source)
            else:
                yield from _images_in(source, white_levels)
        except UserError as error:
            yield Frame(source, partial(_fail, error), 0, number=-1)


def _fail(error: UserError) -> NoReturn:
    raise error


def _images_in(source: Source, white_levels: WhiteLevels | None) -> Iterator[Frame]:
    number, start = 0, 0.0
    try:
        with Image.open(source.path) as file:
            for image in ImageSequence.Iterator(file):
                if source.kind == "pages" and not _is_a_page(image):
                    continue
                pixels = _pixels(image, source.path)
                milliseconds = image.info.get("duration", 0)  # WebP tells it only once decoded
                duration = (milliseconds if milliseconds > _TOO_SHORT_MS else _USUAL_MS) / 1000
                read = partial(to_bgr, pixels, white_levels, f"frame {number} of {source.path}")
                yield Frame(source, read, pixels.nbytes, number, start, duration)
                number, start = number + 1, start + duration
    except (*_DAMAGE, Image.DecompressionBombError) as error:
        raise UserError(f"cannot read {source.path} from frame {number} on: {error}") from error


def _pixels(image: Any, path: Path) -> np.ndarray:
    """At the file's own depth, as `read_pixels` gives the first."""
    bits: Any = image.tag_v2.get(ExifTags.Base.BitsPerSample, ()) if image.format == "TIFF" else ()
    if len(bits) > 1 and bits[0] > 8:  # Pillow would keep only the high byte
        content, page = np.memmap(path, np.uint8, "r"), image.tell()
        flags = cv2.IMREAD_COLOR | cv2.IMREAD_ANYDEPTH
        return cv2.imdecodemulti(content, flags, range=(page, page + 1))[1][0]
    upright = ImageOps.exif_transpose(image)
    if upright.mode[0] in "IF":
        return np.asarray(upright)
    return np.asarray(upright.convert("RGB"))[:, :, ::-1]
