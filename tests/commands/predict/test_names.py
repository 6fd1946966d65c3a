import random
import unicodedata
from pathlib import Path

from iou_d2.commands.predict.frames import Source
from iou_d2.commands.predict.names import OutputNames


def sources_of(names):
    return [Source(Path("/in", x), "video" if x.endswith("mp4") else "still") for x in names]


def test_a_still_keeps_its_name_beside_a_video_whose_frame_would_take_it():
    video, still = sources = sources_of(["clip.mp4", "clip_000001.png"])
    names = OutputNames(sources)
    assert names.of(still, ".txt") == Path("clip_000001.txt")
    assert names.of(video, ".txt", 1) == Path("clip_mp4_000001.txt")


def test_no_two_inputs_share_an_output_on_any_file_system():
    rng = random.Random(0)
    folders = ["", "", "d/", "D/", "a.txt/", "a_000001.txt/"]
    stems = ["a", "A", "a_jpg", "a.jpg", "a_mp4", "a_jpg~2", "\u00e9", "e\u0301", "Classes"]
    for _ in range(80):
        parts = folders, stems, ["", "_000001"], [".jpg", ".JPG", ".png", ".mp4"]
        files = {"top.png", *("".join(map(rng.choice, parts)) for _ in range(25))}
        names = OutputNames(sources := sources_of(sorted(files)), reserved=["classes"])
        written = [Path("classes.txt")]
        for source in sources:
            frames = [None] if source.kind == "still" else [0, 1]
            written += [names.of(source, ".txt", frame) for frame in frames]
        written += {x.parent for x in written if x.parent.suffix}
        seen = {unicodedata.normalize("NFC", str(path)).lower() for path in written}
        assert len(seen) == len(written)


def test_flat_names_have_no_folders_and_still_differ():
    sources = [Source(Path("/in", name), "still") for name in ("b/a.jpg", "b_a.jpg", "b/c/d.jpg")]
    names = OutputNames(sources, flat=True)
    written = [names.of(source, ".txt").as_posix() for source in sources]
    assert written == ["b_a_jpg.txt", "b_a_jpg~2.txt", "b_c_d.txt"]
