"""What the names of an export's files and folders say: the split, and which belong together."""

import re
from collections import defaultdict
from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path, PurePosixPath
from unicodedata import normalize
from urllib.parse import unquote

_SPLITS = {
    **dict.fromkeys(["train", "training", "trainval"], "train"),
    **dict.fromkeys(["val", "valid", "validate", "validation", "minival"], "val"),
    **dict.fromkeys(["test", "testing"], "test"),
}
# Words that say what kind of file a folder holds, and not which photographs.
_KINDS = {
    *(
        "image",
        "img",
        "jpegimage",
        "imageset",
        "jpeg",
        "jpg",
        "png",
        "photo",
        "picture",
        "pic",
        "frame",
    ),
    *("label", "annotation", "annotated", "annot", "anno", "ann", "box", "boxe", "bbox", "gt"),
    *("coco", "yolo", "voc", "pascal", "labelme", "json", "xml", "txt", "instance"),
    *("data", "dataset", "obj", "set", "list", "split", "autosplit", "file", "and"),
}
_JOINED_SPLIT = re.compile(rf"\b({'|'.join(_SPLITS)})(set|data|images|labels)\b")
# Label Studio puts eight hex digits before the name of an image that it uploads or downloads.
UPLOAD_PREFIX = re.compile(r"^(?!\d{8}-)[0-9a-f]{8}(-|__)")


def folded(name: str) -> str:
    """One spelling for names that Windows or macOS would take for the same."""
    return normalize("NFC", name).casefold()


def as_parts(stated: object) -> tuple[str, ...]:
    """Of a path that any system wrote, a URL, or Label Studio's address of a local file."""
    text = str(stated).strip()
    if "?d=" in text:
        text = unquote(text.partition("?d=")[2])
    elif text.startswith(("http://", "https://")):
        text = unquote(text.partition("?")[0])
    return PurePosixPath(text.replace("\\", "/")).parts


@lru_cache(4096)
def _words(name: str) -> tuple[str, ...]:
    """Those that do not name a kind of file, with one spelling for each split."""
    words = re.findall(r"[^\W\d_]+|\d+", folded(name))
    words = _JOINED_SPLIT.sub(r"\1", " ".join(words)).split()
    return tuple(_SPLITS.get(word, word) for word in words if word.removesuffix("s") not in _KINDS)


def subject_of(folder: Path) -> tuple[str, ...]:
    """The same for the folders of labels and of their images: Annotations/Test and Images/Test."""
    return tuple(word for part in folder.parts for word in _words(part))


def _split_and_rest(name: str) -> tuple[str | None, tuple[str, ...]]:
    words = _words(name)
    # "Train and Validation" is for training, and the validation images are drawn from it.
    split = next((word for word in ("train", "val", "test") if word in words), None)
    return split, tuple(word for word in words if word not in _SPLITS and not word.isdecimal())


def split_in(name: str) -> str | None:
    return _split_and_rest(name)[0]


def split_called(name: str) -> str | None:
    """The split of a name that says nothing else: Validation, instances_val2017, obj_test_data."""
    split, rest = _split_and_rest(name)
    return None if rest else split


def splits_among(siblings: Iterable[str]) -> dict[str, str | None]:
    """cats_test is a split beside cats_train, but blood_test beside train_station is none."""
    parsed = {name: _split_and_rest(name) for name in siblings}
    by_rest = defaultdict(set)
    for split, rest in parsed.values():
        by_rest[rest].add(split)
    has_train = any(split == "train" for split, _ in parsed.values())

    def is_meant(name: str, split: str | None, rest: tuple[str, ...]) -> bool:
        # Unlike "train", "test" and "valid", the word "val" rarely means anything else.
        is_val = split == "val" and "valid" not in re.findall("[a-z]+", name.lower())
        if is_val and (has_train or None in by_rest[rest]):
            return True
        return not rest or len(by_rest[rest] - {None}) > 1

    return {name: said[0] if is_meant(name, *said) else None for name, said in parsed.items()}


def splits_of(paths: Iterable[Path]) -> dict[Path, str | None]:
    """The split that each relative path names, judged beside the others."""
    paths = set(paths)
    children: dict[tuple[str, ...], set[str]] = defaultdict(set)
    for path in paths:
        for depth, part in enumerate(path.parts):
            children[path.parts[:depth]].add(part)
    named = {parent: splits_among(names) for parent, names in children.items()}
    said = {
        path: [named[path.parts[:depth]][part] for depth, part in enumerate(path.parts)]
        for path in paths
    }
    # A folder around everything, such as test/ around train/ and val/, tells nothing apart.
    shared: tuple[str, ...] = ()
    while len(children[shared]) == 1:
        shared += tuple(children[shared])
    if any(any(splits[len(shared) :]) for splits in said.values()):
        said = {path: splits[len(shared) :] for path, splits in said.items()}
    # In val/train/, "train" is a class. In training_data/val/, "val" is the split.
    return {
        path: next((split for split in ("val", "test", "train") if split in splits), None)
        for path, splits in said.items()
    }
