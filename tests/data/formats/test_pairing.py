import cProfile
import pstats

import pytest

from iou_d2.data import load_dataset
from iou_d2.data.formats import find_labels
from iou_d2.errors import UserError
from tests.support import exports
from tests.support.exports import BOX, DATA, LINE, coco, everything, following, read, sides, write

LABELS = {
    ".txt": LINE,
    ".xml": exports.voc("0"),
    ".json": exports.labelme("gone.png", exports.shape(label="0")),
}
FOUND = [("0", BOX)]
each_format = pytest.mark.parametrize("suffix", LABELS)


def beside(suffix, *stems):
    return {f"{stem}{end}": LABELS.get(end) for stem in stems for end in (".png", suffix)}


@each_format
@pytest.mark.parametrize(
    ("image", "label"),
    [
        ("data/a.png", "label/a"),
        ("IMAGES/a.png", "ANNOTATIONS/a"),
        ("Images/Site 1/a.png", "Annotations/Site 1/Human/YOLO/a"),
        ("images/cats/a.png", "annotations/a"),
        ("Bilder/a.png", "Labels/a.png"),
        ("images/caf\u00e9.png", "labels/1a2b3c4d__cafe\u0301"),
    ],
)
def test_labels_find_their_images_in_related_folders(tmp_path, suffix, image, label):
    write(tmp_path, {image: None, label + suffix: LABELS[suffix]})
    assert everything(tmp_path) == {image: FOUND}


@each_format
def test_unrelated_folders_are_never_paired(tmp_path, caplog, suffix):
    strays = {"clip2/images/a.png": None, f"clip3/labels/a{suffix}": LABELS[suffix]}
    write(tmp_path, beside(suffix, "clip1/a") | strays)
    assert everything(tmp_path) == {"clip1/a.png": FOUND}
    assert all(name in caplog.text for name in strays)


@each_format
def test_images_may_lie_elsewhere(tmp_path, suffix):
    write(tmp_path, {"photos/a.png": None, f"mine/a{suffix}": LABELS[suffix]})
    with pytest.raises(UserError, match=r"Set data\.image_root"):
        read(tmp_path / "mine")
    assert everything(tmp_path, "mine", image_root=tmp_path / "photos") == {"photos/a.png": FOUND}


@pytest.mark.parametrize(
    "files",
    [
        {"images/a.png": None, **{f"labels/{name}/a.txt": LINE for name in ("Al", "Bo b", "Cy")}},
        {"images/a.png": None, "images/a.tif": None, "labels/a.txt": LINE},
        {"images/a.png": None, "a.json": coco("a.png", label="0"), "b.json": coco("a.png")},
        {"images/a.png": None, "images/a.txt": LINE, "c.json": coco("a.png", label="0")},
        {"images/a.png": None, "zoomed/a.png": None, "c.json": coco("C:/gone/a.png", label="0")},
    ],
)
def test_following_the_advice_settles_what_is_ambiguous(tmp_path, files):
    write(tmp_path, files)
    settings = {}
    with pytest.raises(UserError) as raised:
        read(tmp_path)
    settings |= following(raised.value)
    if len(files) == 4:  # a third rival is named next
        with pytest.raises(UserError) as raised:
            read(tmp_path, **settings)
        settings |= following(raised.value)
    assert everything(tmp_path, **settings) == {"images/a.png": FOUND}


@each_format
@pytest.mark.parametrize(
    ("train", "val"),
    [
        ("Train", "Validation"),
        ("trainingset", "testset"),
        ("Train and Validation", "Test"),
        ("TrainImages", "ValImages"),
        ("Drone2019-DET-train", "Drone2019-DET-val"),
        ("training_data/all", "training_data/val"),
        ("test/train", "test/valid"),
        ("train/bus", "val/train"),
        ("train_station", "Validation"),
    ],
)
def test_folders_give_the_split(tmp_path, suffix, train, val):
    write(tmp_path, beside(suffix, f"{train}/a", f"{val}/a"))
    assert sides(tmp_path) == [[f"{train}/a.png"], [f"{val}/a.png"]]


@pytest.mark.parametrize(
    "stem",
    ["blood_test/a", "test_tubes/a", "valid_tickets/a", "contest/a", "train/test", "train/val_1"],
)
def test_a_name_that_only_looks_like_a_split_moves_nothing(tmp_path, stem):
    write(tmp_path, beside(".txt", "train/b", "val/c", stem))
    assert sides(tmp_path) == [sorted(["train/b.png", f"{stem}.png"]), ["val/c.png"]]


@each_format
def test_lists_give_the_split(tmp_path, caplog, suffix):
    lists = {"Train.txt": "one\\a.png\none\\b.png\none/gone.png", "val_list.txt": "two/a\none/b"}
    write(tmp_path, beside(suffix, "one/a", "one/b", "one/unlisted", "two/a") | lists)
    assert sides(tmp_path) == [["one/a.png"], ["one/b.png", "two/a.png"]]
    assert "no split lists them: one/unlisted.png" in caplog.text
    assert "not there: one/gone.png" in caplog.text


def test_each_voc_year_has_its_own_lists(tmp_path):
    for year, (train, val) in {
        "VOC2007": ("train", "val"),
        "VOC2012": ("Train", "Validation"),
    }.items():
        files = {f"ImageSets/Main/{train}.txt": "1", f"ImageSets/Main/{val}.txt": "2\n3\n4"}
        files |= {"ImageSets/Main/cat_val.txt": "1 -1", "ImageSets/Segmentation/val.txt": "1"}
        files |= {f"JPEGImages/{k}.png": None for k in range(1, 6)} | {
            "SegmentationClass/1.png": None
        }
        files |= {f"Annotations/{k}.xml": exports.voc() for k in (1, 2, 5)} | {
            "Annotations/3.xml": ""
        }
        write(tmp_path / year, files)
    train, val = sides(tmp_path)
    assert train == [f"VOC{year}/JPEGImages/1.png" for year in (2007, 2012)]
    assert val == [f"VOC{year}/JPEGImages/{k}.png" for year in (2007, 2012) for k in (2, 3, 4)]


def test_a_class_that_only_validation_shows_is_a_class(tmp_path):
    write(tmp_path, beside(".xml", "train/a", "val/a") | {"val/a.xml": exports.voc("eel")})
    val = load_dataset(data=DATA | {"path": str(tmp_path)}, split="val")
    assert exports.objects(tmp_path, val) == {"val/a.png": [("eel", BOX)]}


@each_format
def test_an_image_that_was_never_labelled_is_not_background(tmp_path, caplog, suffix):
    write(tmp_path, beside(suffix, "train/a", "val/a") | {"train/b.png": None, "val/b.png": None})

    def used(split):
        data = DATA | {"path": str(tmp_path)}
        dataset = load_dataset(data=data, split=split, filter_unlabelled=split == "train")
        return [record["name"] for record in dataset.records]

    assert [x.get("labelled") for x in read(tmp_path).train.records] == [None, False]
    assert used("train") + used("val") == ["train/a.png", "val/a.png"]
    assert "2 images were never labelled" in caplog.text
    write(tmp_path, {f"train/b{suffix}": "", f"val/b{suffix}": ""})  # as the summary advises
    assert len(used("train") + used("val")) == 4


def test_ultralytics_background_is_doubted_beside_misnamed_labels(tmp_path):
    write(tmp_path, exports.yolo("images/a.png") | {"images/b.png": None})
    assert "labelled" not in read(tmp_path).train[1]
    write(tmp_path, {"labels/b_misnamed.txt": LINE})
    assert read(tmp_path).train[1]["labelled"] is False


@pytest.mark.parametrize("suffix", [*LABELS, "coco"])
def test_work_is_linear_when_many_folders_repeat_their_names(tmp_path, suffix):
    def calls(count):
        stems = [f"clip{k}/frame" for k in range(count)]
        stale = [f"D:/gone/{stem}.png" for stem in stems]
        if suffix == "coco":
            files = {f"{stem}.png": None for stem in stems} | {"a.json": coco(*stale)}
        else:
            files = beside(suffix, *stems) | {"train.txt": "\n".join(stale)}
        root = write(tmp_path / str(count), files)
        with cProfile.Profile() as profile:
            assert len(find_labels(root)[0].checked()) == count
        return pstats.Stats(profile).total_calls

    assert calls(160) < 9 * calls(20)


@pytest.mark.parametrize(
    ("name", "line"),
    [
        ("{}.txt", "JPEGImages/{0}.png Annotations/{0}.xml"),
        ("{}_labels.csv", "class,filename\ncat,{0}.png\ndog,{0}.png"),
        ("splits/{}.csv", '"{}";1'),
        ("ImageSets/{}.txt", "# 2024\n{}"),
    ],
)
def test_lists_may_have_more_columns_and_a_folder_of_their_own(tmp_path, caplog, name, line):
    write(tmp_path, beside(".xml", "all/train1", "all/val1", "all/unlisted"))
    write(tmp_path, {name.format(split): line.format(f"{split}1") for split in ("train", "val")})
    assert sides(tmp_path) == [["all/train1.png"], ["all/val1.png"]]
    assert "not there" not in caplog.text


def test_a_list_that_is_not_used_is_named(tmp_path, caplog):
    files = {"data.yaml": "train: a\nval: b\nnc: 1", "val.txt": "a/1.png"}
    assert sides(write(tmp_path, beside(".txt", "a/1", "b/1") | files)) == [
        ["a/1.png"],
        ["b/1.png"],
    ]
    assert "as other files give the split: val.txt" in caplog.text


def test_a_saved_draw_is_repeated_but_a_given_split_is_not_trained_on(tmp_path):
    write(tmp_path, beside(".txt", "train/a", "train/b", "val/c", "val/d"))
    splits = read(tmp_path, val_images=["train/b.png", "val/c.png"])
    assert list(exports.objects(tmp_path, splits.train)) == ["train/a.png"]
    assert splits.drawn == ["train/b.png", "val/c.png"]


def test_excluding_a_label_file_makes_no_background(tmp_path):
    write(tmp_path, exports.yolo("images/a.png", "images/b.png"))
    assert read(tmp_path, exclude=["labels/b.txt"]).train[1]["labelled"] is False
