"""Pascal VOC: an XML file for each image."""

import math
from collections import defaultdict
from pathlib import Path
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from ...errors import UserError
from ...files import read_bytes, read_text
from ..checks import WHERE, Faults, under
from ..conventions import numbers
from ..dataset import tidy_name
from .labels import ImageIndex, Labels, as_parts, split_named_in

_CORNERS = ("xmin", "ymin", "xmax", "ymax")


class VocLabels(Labels):
    def __init__(self, root: Path, split: str | None, images: list[dict], names: list[str]) -> None:
        super().__init__(f"{root} ({split})" if split else str(root), split, under(root))
        self.root = root
        ids = {name: k + 1 for k, name in enumerate(names)}
        self.content = {
            "images": images,
            "annotations": [x for image in images for x in image["_objects"]],
            "categories": [{"id": k, "name": name} for name, k in ids.items()],
        }
        for entry in self.content["annotations"]:
            entry["category_id"] = ids[entry["_name"]]

    def can_move(self, entry: dict) -> bool:
        return not entry["attributes"]["rotation"]

    def files(self) -> dict[Path, bytes]:
        files = {}
        for image in self.content["images"]:
            content = read_bytes(image["_label"])
            if moved := [x for x in image["_objects"] if x["bbox"] != x["_given"]]:
                tree = ElementTree.fromstring(content)
                for entry in moved:
                    x, y, width, height = entry["bbox"]
                    box = tree.findall("object")[entry["_index"]].findall("bndbox")[0]
                    corners = (x, y, x + width, y + height)
                    for tag, value, shift in zip(_CORNERS, corners, _origin(tree), strict=True):
                        # Most readers of this format take only whole numbers.
                        box.findall(tag)[0].text = str(round(value + shift))
                content = ElementTree.tostring(tree, "utf-8")
            files[image["_label"].relative_to(self.root)] = content
        return files


def label_files(files: list[Path]) -> list[Path]:
    candidates = (x for x in files if x.suffix.lower() == ".xml")
    return [
        x for x in candidates if any(y in _start(x) for y in (b"<annotation>", b"<annotation "))
    ]


def _start(path: Path) -> bytes:
    return read_bytes(path)[:2000].replace(b"\0", b"")  # as in UTF-16


def find_voc(files: list[Path], index: ImageIndex) -> list[Labels]:
    root, faults, labels = index.root, Faults(str(index.root)), label_files(files)
    stems = {x.stem for x in labels}
    entries = [{"id": k + 1, "_label": x, WHERE: str(x)} for k, x in enumerate(labels)]
    images = list(faults.each("labels", entries, lambda x: _read(x, index, stems)))
    faults.report()
    lists = {x.stem: x for x in files if x.parent.parts[-2:] == ("ImageSets", "Main")}
    listed = {
        name: split
        for split, key in [
            ("train", "trainval"),
            ("train", "train"),
            ("test", "test"),
            ("val", "val"),
        ]
        for name in (read_text(lists[key]).splitlines() if key in lists else [])
    }
    listed = {Path(name.strip()).name: split for name, split in listed.items()}
    by_split = defaultdict(list)
    for image in images:
        label = image["_label"]
        split = listed.get(label.stem) or split_named_in(label.parent.relative_to(root))
        by_split[split].append(image)
    names = sorted({x["_name"] for image in images for x in image["_objects"]})
    return [VocLabels(root, split, part, names) for split, part in by_split.items()]


def _read(image: dict, index: ImageIndex, stems: set[str]) -> dict:
    label = image["_label"]
    try:
        tree = ElementTree.fromstring(read_bytes(label))
    except ElementTree.ParseError as error:
        raise UserError(f"it is not XML: {error}") from error
    path = _image_of(label, (tree.findtext("filename") or "").strip(), index, stems)
    objects = [
        _object(x, _origin(tree))
        | {"image_id": image["id"], "_index": k, WHERE: f"{label}, object {k + 1}"}
        for k, x in enumerate(tree.findall("object"))
    ]
    size = {x: float(tree.findtext(f"size/{x}") or 0) for x in ("width", "height")}
    return (
        image | size | {"file_name": path.relative_to(index.root).as_posix(), "_objects": objects}
    )


def _image_of(label: Path, stated: str, index: ImageIndex, stems: set[str]) -> Path:
    """The image named like the label file. Renaming the pair leaves `filename` stale."""
    name = (as_parts(stated) or ("",))[-1]
    own = index.by_stem.get(label.stem, [])
    named = index.by_name.get(name) or index.by_stem.get(name, [])
    if not (own or named):
        raise UserError(f"there is no image {label.stem}.* or {name}")
    if own and named and named[0].stem not in stems:
        raise UserError(f"it is named after {own[0].name}, but says that it labels {named[0].name}")
    return index.nearest([x for x in own if x in named] or own or named, label)


def _origin(tree: Element) -> tuple[int, ...]:
    """What a writer adds to the corners. Labelling tools count from 0, as we do."""
    source = (tree.findtext("source/database") or "").lower()
    return (1, 1, 1, 1) if "roboflow" in source else (1, 1, 0, 0) if "voc20" in source else (0,) * 4


def _object(node: Element, origin: tuple[int, ...]) -> dict:
    if node.find("bndbox") is None and node.find("robndbox") is not None:
        tags = ("cx", "cy", "w", "h", "angle")
        x, y, width, height, turn = numbers(
            [node.findtext(f"robndbox/{t}") for t in tags], "robndbox"
        )
        box, degrees = [x - width / 2, y - height / 2, width, height], math.degrees(turn)
    else:
        corners = numbers([node.findtext(f"bndbox/{tag}") for tag in _CORNERS], "bndbox")
        x1, y1, x2, y2 = (value - shift for value, shift in zip(corners, origin, strict=True))
        box = [x1, y1, x2 - x1, y2 - y1]
        degrees = float(node.findtext("attributes/attribute[name='rotation']/value") or 0)
    return {
        "_name": tidy_name(node.findtext("name") or ""),
        "bbox": box,
        "_given": box,
        "attributes": {"rotation": degrees},
        # As in the VOC challenge, finding a difficult object is neither right nor wrong.
        "iscrowd": (node.findtext("difficult") or "").strip().lower() in ("1", "true"),
    }
