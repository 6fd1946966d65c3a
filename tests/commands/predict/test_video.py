import cv2
import numpy as np
import pytest
from PIL import Image

from iou_d2.commands.predict.sources import find_sources, frames_of
from iou_d2.commands.predict.video import write_video
from iou_d2.errors import UserError
from tests.support.videos import make_video

UNEVEN = [0, 1, 2, 3, 15, 30, 45]


def read(path):
    return [(frame, frame.read()) for frame in frames_of(find_sources([path]), None)]


def by_opencv(path):
    """(seconds, pixels) of each frame."""
    video, frames = cv2.VideoCapture(str(path)), []
    while (pixels := video.read()[1]) is not None:
        frames.append((video.get(cv2.CAP_PROP_POS_MSEC) / 1000, pixels))
    return frames


@pytest.mark.parametrize(
    ("name", "settings", "count"),
    [
        ("uneven.webm", {"ticks": UNEVEN}, 7),
        ("uneven.avi", {"ticks": UNEVEN}, 7),
        ("longer_sound.mkv", {"sound": 5}, 20),
        ("no_length.webm", {"live": "1"}, 20),
        ("trimmed.mp4", {"ticks": range(-8, 12)}, 12),  # an edit list hides the first eight
        ("turned.mp4", {"turn": 90}, 20),
        ("stream.ts", {}, 20),
    ],
)
def test_a_whole_video_gives_the_frames_that_opencv_gives(tmp_path, name, settings, count):
    path = make_video(tmp_path / name, **settings)
    frames, wanted = read(path), by_opencv(path)
    assert len(frames) == count
    for (_, pixels), (_, expected) in zip(frames, wanted, strict=True):
        assert np.array_equal(pixels, expected)


def test_av1_is_read(tmp_path):
    assert len(read(make_video(tmp_path / "a.mp4", range(3), (64, 64), "libsvtav1"))) == 3


def test_joined_recordings_are_whole_and_keep_time(tmp_path):
    (tmp_path / "both.ts").write_bytes(2 * make_video(tmp_path / "one.ts").read_bytes())
    starts = [frame.start for frame, _ in read(tmp_path / "both.ts")]
    assert starts == pytest.approx(np.arange(40) / 25)


@pytest.mark.parametrize("name", ["a.avi", "a.mkv", "a.mp4", "a.ts", "a.webm"])
@pytest.mark.parametrize("harm", ["cut", "zeros at the end", "a hole"])
def test_a_damaged_video_is_named_after_its_readable_frames(tmp_path, name, harm):
    settings = {"movflags": "faststart"} if name == "a.mp4" else {}
    path = make_video(tmp_path / name, **settings)
    content = path.read_bytes()
    kept, lost = content[: len(content) // 2], len(content) // 5
    rest = {
        "cut": b"",
        "zeros at the end": bytes(len(content) - len(kept)),
        "a hole": bytes(lost) + content[len(kept) + lost :],
    }
    path.write_bytes(kept + rest[harm])
    *whole, last = frames_of(find_sources([path]), None)
    assert len([frame.read() for frame in whole]) > 1
    with pytest.raises(UserError, match=f"{name} is damaged"):
        last.read()


def test_a_playlist_in_disguise_opens_no_other_file(tmp_path):
    make_video(tmp_path / "other.avi")
    (tmp_path / "list.mp4").write_text("ffconcat version 1.0\nfile other.avi\n")
    with pytest.raises(UserError, match=r"cannot read .*list\.mp4"):
        read(tmp_path / "list.mp4")


def test_typescript_is_no_video(tmp_path):
    (tmp_path / "code.ts").write_text("let a = 1;")
    video = make_video(tmp_path / "clip.ts")
    assert [source.path for source in find_sources([tmp_path])] == [video]


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("uneven.webm", {"ticks": UNEVEN}),
        ("odd.mkv", {"ticks": range(3), "size": (47, 63)}),
        ("wide.mkv", {"ticks": range(2), "size": (16, 8200)}),
        ("reordered.avi", {"ticks": range(12), "codec": "libx264"}),
    ],
)
def test_a_drawn_video_has_the_times_and_size_of_its_source(tmp_path, name, settings):
    frames = read(make_video(tmp_path / name, **settings))
    colour = (200, 30, 90)
    with (tmp_path / "drawn.mp4").open("wb") as file:
        write_video(file, ((frame, np.full_like(pixels, colour)) for frame, pixels in frames))
    times, pictures = zip(*by_opencv(tmp_path / "drawn.mp4"), strict=True)
    assert times == pytest.approx(np.divide(settings["ticks"], 25), abs=1e-3)
    assert {picture.shape[:2] for picture in pictures} == {settings.get("size", (48, 64))}
    assert pictures[-1].mean((0, 1)) == pytest.approx(colour, abs=4)


@pytest.mark.parametrize("suffix", [".gif", ".png", ".webp"])
def test_an_animation_gives_each_frame_at_its_time(tmp_path, suffix):
    first, *others = (Image.new("RGB", (20, 10), (red, 0, 0)) for red in (50, 150, 250))
    path = tmp_path / f"a{suffix}"
    first.save(path, save_all=True, append_images=others, duration=[200, 500, 100], lossless=True)
    frames = read(path)
    assert [pixels[0, 0].tolist() for _, pixels in frames] == [[0, 0, x] for x in (50, 150, 250)]
    assert [frame.start for frame, _ in frames] == pytest.approx([0, 0.2, 0.7])


@pytest.mark.parametrize("channels", [(), (3,)])
def test_each_page_of_a_deep_tiff_is_read_as_a_still_would_be(tmp_path, channels):
    rng = np.random.default_rng(0)
    pages = [rng.integers(0, 4096, (side, 12, *channels), np.uint16) for side in (8, 9, 10)]
    cv2.imwritemulti(str(tmp_path / "all.tif"), pages)
    for page, (_, pixels) in zip(pages, read(tmp_path / "all.tif"), strict=True):
        cv2.imwrite(str(tmp_path / "one.tif"), page)
        assert np.array_equal(pixels, read(tmp_path / "one.tif")[0][1])


def test_previews_and_depth_maps_are_no_frames(tmp_path):
    photo, preview = Image.new("RGB", (32, 32)), Image.new("RGB", (8, 8))
    photo.save(tmp_path / "a.jpg", "MPO", save_all=True, append_images=[preview])
    preview = preview.copy()
    preview.encoderinfo = {"tiffinfo": {254: 1}}
    photo.save(tmp_path / "a.tif", save_all=True, append_images=[preview])
    assert [source.kind for source in find_sources([tmp_path])] == ["still", "still"]
