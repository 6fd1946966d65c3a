import numpy as np
import pytest

from iou_d2.errors import UserError
from tests.support.exports import BOX, LINE, everything, following, read, sides, write, yolo

SET = yolo("images/train/a.png", "images/val/b.png")
YAML = "train: images/train\nval: images/val\nnames: [cat]\n"
SIDES = [["images/train/a.png"], ["images/val/b.png"]]
CAT = [("cat", BOX)]


@pytest.mark.parametrize("description", [{"data.yaml": YAML}, {"classes.txt": "cat"}])
@pytest.mark.parametrize(
    "clutter",
    [
        {"runs/detect/predict/labels/empty.txt": LINE, "runs/detect/predict/empty.png": None},
        {"mine/predict2/labels/empty.txt": LINE, "mine/predict2/empty.png": None},
        {"labels/train/a.png": None},
        {"labels/train_original/a.txt": LINE, "labels/train_original/empty.txt": LINE},
        {"annotations/a.txt": LINE, "annotations/empty.txt": LINE},
        {"masks/train/a.png": None},
    ],
)
def test_other_files_of_the_same_name_change_nothing(tmp_path, caplog, description, clutter):
    write(tmp_path, SET | description | {"images/train/empty.png": None} | clutter)
    wanted = {"images/train/a.png": CAT, "images/train/empty.png": [], "images/val/b.png": CAT}
    assert everything(tmp_path) == wanted
    assert all(name in caplog.text for name in clutter)


@pytest.mark.parametrize(
    "text",
    [
        YAML.replace("val:", "validation:") + "test: null",
        YAML.replace("val:", "Validation:").replace("train:", "Train:") + "path: .",
        YAML.replace("images/", "../images/") + "test:",
        YAML.replace(": images/", ": C:\\gone\\images\\"),
        YAML + "path: ../datasets/gone",
        "train: images\nval: [images/val]\ntest: images\nnames: {0: cat}",
    ],
)
def test_a_descriptions_split_is_honoured(tmp_path, caplog, text):
    assert sides(write(tmp_path, SET | {"data.yaml": text})) == SIDES
    assert "have no images" not in caplog.text


@pytest.mark.parametrize("path", ["{}/datasets/pets", "datasets/pets", "pets", "../datasets/pets"])
def test_path_wins_over_the_folders_beside_the_description(tmp_path, monkeypatch, path):
    write(tmp_path / "datasets/pets", SET)
    old = yolo("images/train/old.png", "images/val/old.png")
    write(tmp_path / "cfg", old | {"pets.yaml": f"{YAML}path: {path.format(tmp_path)}"})
    monkeypatch.chdir(tmp_path)
    assert sides(tmp_path / "datasets/pets", tmp_path / "cfg/pets.yaml") == SIDES
    assert everything(tmp_path, "cfg/pets.yaml")["datasets/pets/images/val/b.png"] == CAT


def test_a_path_that_exists_is_not_passed_over(tmp_path):
    write(tmp_path, SET | {"new/notes.md": "", "data.yaml": f"{YAML}path: {tmp_path}/new"})
    with pytest.raises(UserError, match=r"no images at images/train, starting from `path`"):
        read(tmp_path)


def test_a_dot_means_the_descriptions_folder_wherever_one_stands(tmp_path, monkeypatch):
    monkeypatch.chdir(write(tmp_path / "other", SET))
    assert sides(write(tmp_path / "set", SET | {"data.yaml": f"{YAML}path: ."})) == SIDES


def test_a_split_that_is_a_link_is_read(tmp_path):
    write(tmp_path, yolo("a_pool/images/b.png", "train/images/a.png"))
    write(tmp_path, {"data.yaml": "train: train/images\nval: val/images\nnames: [cat]"})
    (tmp_path / "val").symlink_to(tmp_path / "a_pool")
    assert everything(tmp_path) == {"train/images/a.png": CAT, "val/images/b.png": CAT}


def test_darknets_lists_and_names(tmp_path):
    files = yolo("data/obj/a.png", "data/obj/b.png") | {
        "data/obj.data": "classes = 1\ntrain = data/one.txt\nvalid = data/test.txt\nnames = data/n",
        "data/n": "cat\n",
        "data/one.txt": "data/obj/a.png",
        "data/test.txt": "/content/darknet/data/obj/b.png",
    }
    assert sides(write(tmp_path, files)) == [["data/obj/a.png"], ["data/obj/b.png"]]
    assert everything(tmp_path)["data/obj/a.png"] == CAT


def test_each_folder_has_its_own_class_list(tmp_path):
    lists = {"cats/classes.txt": "cat", "dogs/classes.txt": "dog\ncat"}
    write(tmp_path, yolo("cats/a.png", "dogs/a.png") | lists)
    assert everything(tmp_path) == {"cats/a.png": CAT, "dogs/a.png": [("dog", BOX)]}
    write(tmp_path, yolo("others/a.png"))
    with pytest.raises(UserError, match="could both name the classes"):
        read(tmp_path)
    write(tmp_path, {"others/classes.txt": "eel"})
    assert everything(tmp_path)["others/a.png"] == [("eel", BOX)]


@pytest.mark.parametrize(
    ("text", "more", "name"),
    [
        ("names: [cat, dog]", {"classes.txt": "dog\ncat"}, "cat"),
        ("nc: 1", {"classes.txt": "dog"}, "dog"),
        ("nc: 1", {}, "class_0"),
        ("names: [no]", {}, "no"),
    ],
)
def test_the_class_names_that_apply(tmp_path, text, more, name):
    write(tmp_path, SET | more | {"data.yaml": YAML.replace("names: [cat]", text)})
    assert everything(tmp_path, "data.yaml")["images/val/b.png"] == [(name, BOX)]


def test_one_of_several_descriptions_can_be_given(tmp_path):
    write(tmp_path, SET | {"a.yaml": YAML, "b.yaml": YAML})
    with pytest.raises(UserError, match="Give one in place of the folder") as raised:
        read(tmp_path)
    assert sides(tmp_path, str(raised.value).split()[-1]) == SIDES


def first(root, text, files=(), **settings):
    write(root, yolo("images/a.png", text=text) | {"classes.txt": "cat"} | dict(files))
    return read(root, **settings).train.objects()


@pytest.mark.parametrize(
    "text", [f"{LINE} 1", f"{LINE} 7", f"{LINE} 0", f"{LINE} 12.0", f"{LINE}\n{LINE} # again"]
)
def test_track_ids_and_repeated_lines(tmp_path, text):
    assert [x["bbox"] for x in first(tmp_path, text)] == [BOX]


@pytest.mark.parametrize(
    ("shape", "track"),
    [
        (LINE, ""),
        (LINE, " 1"),
        (LINE, " 9"),
        ("0 .125 .25 .375 .25 .375 .5", ""),
        ("0 .125 .25 .375 .25 .375 .5", " 1"),
    ],
)
def test_predictions_become_labels_only_from_a_given_score(tmp_path, shape, track):
    text = f"{shape} 0.9{track}\n{shape} 0.02{track}"
    with pytest.raises(UserError, match="seems to hold predictions") as raised:
        first(tmp_path, text)
    assert [x["bbox"] for x in first(tmp_path, text, **following(raised.value))] == [BOX]


@pytest.mark.parametrize(
    "points",
    [
        [10, 10, 30, 10, 30, 20],
        [10, 30, 30, 30, 20, 40],  # it ends in a 1, as a track id would
        [40, 20, 44, 21, 43, 24, 39, 23],  # a small turned box, inside the "box" of its first two
        [40, 20, 48, 20, 48, 22, 44, 22, 44, 26, 40, 26],
    ],
)
def test_polygons_become_masks(tmp_path, points):
    fractions = np.reshape(points, (-1, 2)) / [80, 40]
    (found,) = first(tmp_path, "0 " + " ".join(f"{x:g}" for x in fractions.flat))
    assert found["segmentation"] == [pytest.approx(points)]


NOTES = {"notes.json": {"categories": [{"id": 0, "name": "cat", "keypoints": ["ear", "eye"]}]}}


@pytest.mark.parametrize(
    ("points", "files"),
    [
        (".25 .4 2 0 0 0", {"data.yaml": "kpt_shape: [2, 3]"}),
        (".25 .4 2 0 0 0 5", {"data.yaml": "kpt_shape: [2, 3]"}),
        (".25 .4 -1 -1", {"data.yaml": "kpt_shape: [2, 2]"}),
        (".25 .4 2 0.0 0.0 0", NOTES),
        (".25 .4 2 0 0 0", {}),
    ],
)
def test_poses_keep_their_box_and_keypoints(tmp_path, points, files):
    (found,) = first(tmp_path, f"{LINE} {points}", files)
    assert found["bbox"] == BOX
    assert (found["keypoints"][:3], found["keypoints"][5]) == ([20, 16, 2], 0)


def test_keypoints_are_named_and_paired_by_the_description(tmp_path):
    text = "kpt_shape: [3, 2]\nflip_idx: [2, 1, 0]\nkpt_names: {0: [a, b, c]}"
    first(tmp_path, f"{LINE} .2 .4 .25 .4 .3 .4", {"data.yaml": text})
    (category,) = read(tmp_path).train.categories
    assert (category["keypoints"], category["keypoint_flip_map"]) == (["a", "b", "c"], [["a", "c"]])


@pytest.mark.parametrize(
    ("text", "box"),
    [
        ("0 .75 .75 .125 .25 .72 .7 .78 .8", [55, 25, 10, 10]),
        ("0 .5 .5 .6 .7 .4 .6 .6 .4 .4 .4", [16, 6, 48, 28]),
    ],
)
def test_poses_that_could_be_polygons_need_a_word(tmp_path, text, box):
    with pytest.raises(UserError, match="polygons, or boxes with keypoints") as raised:
        first(tmp_path, text)
    as_pose, as_polygon = str(raised.value).split("`")[1::2]
    assert first(tmp_path, text, {"data.yaml": as_pose})[0]["bbox"] == pytest.approx(box)
    assert "segmentation" in first(tmp_path, text, {"data.yaml": as_polygon})[0]


@pytest.mark.parametrize("cause", ["corners", "top left", None])
def test_other_conventions_are_refused_but_not_boxes_over_the_border(tmp_path, cause):
    rng = np.random.default_rng(0)
    starts, sizes = rng.uniform(0, 0.7, (200, 2)), rng.uniform(0.08, 0.3, (200, 2))
    columns = {"corners": [starts, starts + sizes], "top left": [starts, sizes]}
    rows = np.hstack(columns.get(cause, [starts / 0.7, sizes]))
    text = "\n".join("0 " + " ".join(map(str, row)) for row in rows)
    if cause is None:
        assert len(first(tmp_path, text)) == 200
    else:
        with pytest.raises(UserError, match=rf"a\.txt:\d+: .*{cause}"):
            first(tmp_path, text)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_text_as_windows_saves_it(tmp_path, encoding):
    files = {
        "obj/A.TXT": f"{LINE}\t\r\n\r\n",
        "obj/b.txt": LINE,
        "classes.txt": "K\u00e4tzchen\r\n",
        "Train.txt": "obj\\a.png\r\n",
        "Val.txt": '"C:\\My set\\obj\\B.png"\r\n',
    }
    write(tmp_path, {name: text.encode(encoding) for name, text in files.items()})
    write(tmp_path, {"obj/a.PNG": None, "obj/b.png": None})
    assert sides(tmp_path) == [["obj/a.PNG"], ["obj/b.png"]]
    assert everything(tmp_path)["obj/a.PNG"] == [("K\u00e4tzchen", BOX)]


def test_one_tracked_prediction_is_no_triangle(tmp_path):
    assert first(tmp_path, f"{LINE} 0.9 1", min_score=0.5)[0]["bbox"] == BOX


def test_poses_may_stand_beside_plain_boxes(tmp_path):
    found = first(tmp_path, f"{LINE}\n{LINE} .2 .4 1 .3 .4 1 .25 .3 1")
    assert [x["bbox"] for x in found] == [BOX, BOX]


@pytest.mark.parametrize("name", ["classes.txt", "data.yaml"])
def test_an_empty_class_list_or_description_is_refused(tmp_path, name):
    with pytest.raises(UserError, match=name):
        first(tmp_path, LINE, {name: ""})
