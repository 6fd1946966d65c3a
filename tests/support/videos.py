"""Small videos, as recorders and editors leave them."""

from fractions import Fraction

import av
import numpy as np

CODECS = {".avi": "mjpeg", ".mkv": "ffv1", ".mp4": "mpeg4", ".ts": "mpeg2video", ".webm": "libvpx"}


def make_video(path, ticks=range(20), size=(48, 64), codec=None, sound=0, turn=0, **options):
    """Frames of noise at these twenty-fifths of a second, and `sound` seconds of silence."""
    rng = np.random.default_rng(0)
    with av.open(str(path), "w", options=options) as container:
        stream = container.add_stream(codec or CODECS[path.suffix], 25)
        stream.cctx.height, stream.cctx.width = size
        stream.cctx.pix_fmt = "yuvj420p" if stream.cctx.name == "mjpeg" else "yuv420p"
        if turn:
            stream.set_display_rotation(turn)
        audio = container.add_stream("flac", 8000, layout="mono") if sound else None
        for tick in ticks:
            frame = av.VideoFrame.from_ndarray(rng.integers(0, 255, (*size, 3), np.uint8), "bgr24")
            frame.pts, frame.time_base = tick, Fraction(1, 25)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
        if audio:
            silence = np.zeros((1, 8000 * sound), np.int16)
            samples = av.AudioFrame.from_ndarray(silence, "s16", "mono")
            samples.sample_rate, samples.pts = 8000, 0
            container.mux([*audio.encode(samples), *audio.encode()])
    return path
