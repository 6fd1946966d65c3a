"""Pascal VOC: an XML file for each image."""

import math
from contextlib import suppress
from pathlib import Path
from xml.etree import ElementTree
from xml.etree.ElementTree import Element
from xml.parsers import expat

from ...errors import UserError
from ...files import read_bytes
from ..conventions import numbers
from ..dataset import tidy_name
from ..records import WHERE, Faults
from .folder import ExportFolder
from .given_splits import find_split_lists, samples_by_split
from .labels import FileLabels, Labels, text_has
from .names import as_parts
from .pairing import pair_by_name, with_neighbours

_CORNERS = ("xmin", "ymin", "xmax", "ymax")


def label_files(export: ExportFolder) -> list[Path]:
    return [path for path in export.with_suffix(".xml") if text_has(path, r"<annotation[\s>/]")]


def find(export: ExportFolder, recognised: list[Path]) -> list[Labels]:
    labels = with_neighbours(export, recognised, ".xml")
    pairs = pair_by_name(
        export, labels, export.images, ("JPEGImages", "Annotations"), _stated_image
    )
    lists = find_split_lists(export, pairs)
    samples = samples_by_split(export, pairs, recognised, lists)
    return [VocLabels(export, split, part) for split, part in samples.items()]


class VocLabels(FileLabels):
    def read(self, label: Path, image: dict, faults: Faults) -> list[dict]:
        tree = _parsed(label)
        image.update(
            {side: tree.findtext(f"size/{side}", "").strip() for side in ("width", "height")}
        )
        entries = [
            {WHERE: f"{label}, object {index + 1}", "_index": index, "_node": node}
            for index, node in enumerate(tree.findall("object"))
        ]
        return list(faults.each("objects", entries, lambda entry: _object(entry, _origin(tree))))

    def rewrite(self, label: Path, image: dict, changed: list[dict], gone: list[dict]) -> bytes:
        """Only the bytes of the corners change, so comments and the layout stay."""
        content = bytearray(read_bytes(label))
        origin, spans = _origin(_parsed(label)), _corner_spans(bytes(content))
        edits = []
        for entry in changed:
            x, y, width, height = entry["bbox"]
            corners = (x, y, x + width, y + height)
            for tag, value, shift in zip(_CORNERS, corners, origin, strict=True):
                edits.append((*spans[entry["_index"], tag], value + shift))
        for start, end, value in sorted(edits, reverse=True):
            old = content[start:end]
            # Many readers take only whole numbers, so only a file that has fractions gets any.
            new = f"{value:.2f}" if b"." in old else str(round(value))
            wide = "utf-16-le" if old[0] else "utf-16-be"
            content[start:end] = new.encode(wide if 0 in old else "ascii")
        return bytes(content)


def _parsed(label: Path) -> Element:
    try:
        return ElementTree.fromstring(read_bytes(label))
    except (ElementTree.ParseError, LookupError, ValueError) as error:
        raise UserError(f"it is not XML in UTF-8 or UTF-16: {error}") from error


def _stated_image(label: Path) -> str:
    with suppress(UserError, IndexError):
        return as_parts(_parsed(label).findtext("filename", ""))[-1]
    return ""


def _corner_spans(content: bytes) -> dict[tuple[int, str], list[int]]:
    """By an object's index and a corner's tag, where the text of that corner starts and ends."""
    parser = expat.ParserCreate()
    spans: dict[tuple[int, str], list[int]] = {}
    path: list[str] = []
    index = -1

    def start(tag: str, attributes: dict) -> None:
        nonlocal index
        path.append(tag)
        if path[1:] == ["object"]:
            index += 1

    def mark(*text: str) -> None:
        if path[1:-1] == ["object", "bndbox"]:
            position = parser.CurrentByteIndex
            spans.setdefault((index, path[-1]), [position, position])[1] = position

    def end(tag: str) -> None:
        mark()
        path.pop()

    parser.StartElementHandler, parser.EndElementHandler = start, end
    parser.CharacterDataHandler = parser.StartCdataSectionHandler = mark
    parser.Parse(content, True)
    return spans


def _origin(tree: Element) -> tuple[int, ...]:
    """What a writer adds to the corners. Labelling tools count from 0, as we do."""
    source = tree.findtext("source/database", "").lower()
    if "roboflow" in source:
        return (1, 1, 1, 1)
    return (1, 1, 0, 0) if "voc20" in source else (0, 0, 0, 0)


def _object(entry: dict, origin: tuple[int, ...]) -> dict:
    node = entry.pop("_node")
    if node.find("bndbox") is None and node.find("robndbox") is not None:
        values = [node.findtext(f"robndbox/{tag}") for tag in ("cx", "cy", "w", "h", "angle")]
        x, y, width, height, turn = numbers(values, "robndbox")
        box, degrees = [x - width / 2, y - height / 2, width, height], math.degrees(turn)
    else:
        corners = numbers([node.findtext(f"bndbox/{tag}") for tag in _CORNERS], "bndbox")
        x1, y1, x2, y2 = (value - shift for value, shift in zip(corners, origin, strict=True))
        box = [x1, y1, x2 - x1, y2 - y1]
        degrees = float(node.findtext("attributes/attribute[name='rotation']/value") or 0)
    if not (name := tidy_name(node.findtext("name", ""))):
        raise UserError("the name is empty")
    return entry | {
        "_name": name,
        "_movable": not degrees and len(node.findall("bndbox")) == 1,
        "bbox": box,
        "attributes": {"rotation": degrees},
        # As in the VOC challenge, finding a difficult object is neither right nor wrong.
        "iscrowd": node.findtext("difficult", "").strip().lower() in ("1", "true"),
    }
