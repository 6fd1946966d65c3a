"""Reads and writes videos, with each frame at its own time."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from fractions import Fraction
from functools import partial
from pathlib import Path
from typing import IO, Any

import av
import av.logging
import numpy as np

from ...errors import UserError
from .frames import Frame, Source

_USUAL_RATE = 25  # frames a second, for a file that does not say
# Recordings that were joined start their clock again. A smaller step back is a frame out of order.
_RESTART_SECONDS = 0.5
# What FFmpeg states in an AVI file whose writer could not go back to the header.
_UNKNOWN_AVI_LENGTH = 2**30
_TICK = Fraction(1, 90_000)  # MPEG's unit of time, in which all usual frame rates are whole
# VP9 plays in browsers and, unlike H.264, takes odd sizes. These settings keep up with a detector.
_CODEC = "libvpx-vp9"
_ENCODING = {"deadline": "realtime", "cpu-used": "8", "lag-in-frames": "0", "crf": "24", "b": "0"}
_BT_601 = 6  # the colours that FFmpeg converts to, which players must be told


@contextmanager
def _opened(path: Path, **options: str) -> Iterator[tuple[Any, Any]]:
    """The container and its video. A playlist in disguise gets no way to open other files."""
    options["protocol_whitelist"] = "none"
    with path.open("rb") as file, av.open(file, options=options) as container:
        yield container, container.streams.best("video")


def read_video(source: Source) -> Iterator[Frame]:
    """Gives every frame that can be decoded, upright, and only then raises for any damage."""
    number = 0
    faults: list[str] = []
    try:
        with _opened(source.path) as (container, stream):
            if stream is None or stream.cctx is None:
                raise UserError(f"cannot read {source.path}: it has no video that can be decoded")
            aspect = Fraction(stream.sample_aspect_ratio or 1)
            for picture, start, duration in _timed(_decoded(container, stream, faults), stream):
                turns = round(picture.rotation / 90)
                read, size = partial(_upright, picture, turns), 3 * picture.height * picture.width
                shown_aspect = 1 / aspect if turns % 2 else aspect
                yield Frame(source, read, size, number, start, duration, shown_aspect)
                number += 1
        faults += _container_faults(source.path)
    except (av.FFmpegError, OSError) as error:
        faults.append(str(error.strerror))
    if not number:
        raise UserError(f"cannot read {source.path}: {faults[0] if faults else 'it has no frames'}")
    if faults:
        raise UserError(f"{source.path} is damaged ({faults[0]}), and gave {number} frames")


def _upright(picture: Any, turns: int) -> np.ndarray:
    # Bicubic, as in OpenCV, so that frames which a user reads with that give the same results.
    pixels = picture.to_ndarray(format="bgr24", interpolation="BICUBIC")
    return np.ascontiguousarray(np.rot90(pixels, turns))


def _decoded(container: Any, stream: Any, faults: list[str]) -> Iterator[Any]:
    """Notes the first fault. A recording may begin before its first key frame, which is none."""
    count = 0
    for packet in container.demux(stream):
        try:
            pictures = packet.decode()
            is_damaged = any(picture.is_corrupt for picture in pictures)
        except av.InvalidDataError:
            pictures, is_damaged = [], count > 0
        if is_damaged and not faults:
            faults.append(f"frame {count} cannot be decoded")
        count += len(pictures)
        yield from pictures


def _timed(pictures: Iterable[Any], stream: Any) -> Iterator[tuple[Any, float, float]]:
    """Each with its start and duration in seconds. The starts rise from 0."""
    usual = 1 / float(stream.guessed_rate or _USUAL_RATE)
    # AVI stores only the order of decoding, so FFmpeg's times of showing are guesses there.
    is_avi = stream.container.format.name == "avi"
    start, end, shift = -1.0, 0.0, None
    for picture in pictures:
        ticks = picture.dts if is_avi else picture.pts
        if ticks is None:
            start = end
        else:
            stamp = float(ticks * stream.time_base)
            if shift is None or stamp + shift < start - _RESTART_SECONDS:
                shift = end - stamp
            start = stamp + shift if stamp + shift > start else end
        stated = 0 if is_avi else float(picture.duration * stream.time_base)
        duration = stated if stated > 0 else usual
        end = start + duration
        yield picture, start, duration


def _container_faults(path: Path) -> list[str]:
    """What is wrong with the file's structure, such as a missing end.

    Stated lengths are only estimates, and FFmpeg reports most such faults only in its log. That is
    not safe to hear while decoders run on threads, so this pass decodes nothing.
    """
    faults: list[str] = []
    # With so little read on opening, the faults are met in the loop.
    with _log() as messages, _opened(path, probesize="32") as (container, stream):
        messages.clear()
        kind, last, longest_step = container.format.name, 0, 1
        for packet in container.demux(stream or ()):
            # In a transport stream this also marks the place where two whole recordings join.
            if packet.is_corrupt and kind != "mpegts" and not faults:
                faults.append("a frame is cut short")
            if packet.dts is not None:
                last, longest_step = packet.dts, max(longest_step, packet.dts - last)
        if kind == "avi" and last + longest_step < stream.frames < _UNKNOWN_AVI_LENGTH:
            faults.append(f"its header promises {stream.frames} frames")
    return faults + [text.strip() for _, name, text in messages if name == kind]


@contextmanager
def _log() -> Iterator[list[tuple[int, str, str]]]:
    level, skips = av.logging.get_level(), av.logging.get_skip_repeated()
    av.logging.set_level(av.logging.ERROR)
    av.logging.set_skip_repeated(False)
    try:
        with av.logging.Capture() as messages:
            yield messages
    finally:
        av.logging.set_level(level)
        av.logging.set_skip_repeated(skips)


def write_video(file: IO[bytes], pictures: Iterable[tuple[Frame, np.ndarray]]) -> None:
    """An MP4 file of the first picture's size, which shows each at its frame's time."""
    try:
        with av.open(file, "w", format="mp4") as container:
            stream, tick = None, -1
            for frame, pixels in pictures:
                stream = stream or _new_stream(container, frame, pixels)
                picture = av.VideoFrame.from_ndarray(pixels, "bgr24")
                tick = max(tick + 1, round(frame.start / _TICK))
                picture.pts, picture.time_base = tick, _TICK
                for packet in stream.encode(picture):
                    packet.duration = round(frame.duration / _TICK)
                    container.mux(packet)
            if stream:
                container.mux(stream.encode())
    except av.FFmpegError as error:
        raise OSError(error.errno, f"the video encoder failed: {error.strerror}") from error


def _new_stream(container: Any, first: Frame, pixels: np.ndarray) -> Any:
    rate = Fraction(1 / first.duration).limit_denominator(1001)
    stream = container.add_stream(_CODEC, rate, _ENCODING)
    stream.time_base, codec = _TICK, stream.cctx
    codec.height, codec.width = pixels.shape[:2]
    codec.pix_fmt, codec.colorspace, codec.time_base = "yuv420p", _BT_601, _TICK
    codec.sample_aspect_ratio = first.pixel_aspect
    return stream
