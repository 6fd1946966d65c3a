"""Walks records in COCO's shape, whatever format they came in, and lists all faults at once."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple
from unicodedata import normalize

from tqdm import tqdm

from ..errors import UserError, listing
from .conventions import ConventionCheck, numbers, parse_box
from .dataset import Category, tidy_name
from .images import Header, is_exif_turned, read_header

# A stated file name -> the file.
Locate = Callable[[str], Path]
# Readers of other formats say under these keys where an entry stands, such as "a.txt:3", and
# whether it only repeats an earlier one.
WHERE, REPEATED = "_where", "_repeated"

_FLAGS = {"0": 0, "false": 0, "none": 0, "": 0, "1": 1, "true": 1}
_SHOWN_OF_A_KIND = 10
# Fewer entries take no time worth showing, and a bar for each label file would slow the reading.
_ENTRIES_FOR_A_BAR = 1000


def id_key(value: Any) -> str:
    """Makes 7, 7.0 and "7" one id."""
    if isinstance(value, bool) or not isinstance(value, int | float | str):
        raise UserError(f"{value!r} is not an id")
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def under(image_root: Path) -> Locate:
    def locate(name: object) -> Path:
        text = str(name).replace("\\", "/")
        path = image_root / text
        if text.isascii() or path.exists():
            return path
        # macOS writes an accent as a character of its own, and other systems do not.
        spellings = [image_root / normalize("NFC", text), image_root / normalize("NFD", text)]
        return next(filter(Path.exists, spellings), path)

    return locate


def category_name(category: dict) -> str:
    name = "" if category["name"] is None else tidy_name(category["name"])
    if not name:
        raise UserError("the name is empty")
    return name


def is_crowd(annotation: dict) -> int:
    flag = _FLAGS.get(str(annotation.get("iscrowd", 0)).lower().removesuffix(".0"))
    if flag is None:
        raise UserError(f"iscrowd is {annotation['iscrowd']!r}, not 0 or 1")
    return flag


def is_from_label_studio(content: dict) -> bool:
    info = content.get("info")
    return isinstance(info, dict) and info.get("contributor") == "Label Studio"


class Faults:
    """Collects what is wrong with a file's records, to be reported together."""

    def __init__(self, source: str) -> None:
        self.source = source
        self.found: list[str] = []
        self.where = ""  # the entry that is being parsed

    def each(self, section: str, entries: list, parse: Callable[[dict], Any]) -> Iterator[Any]:
        """`parse(entry)` for the entries that it accepts."""
        is_long = len(entries) >= _ENTRIES_FOR_A_BAR
        progress = (
            tqdm(entries, f"Checking {section}", delay=2, leave=False) if is_long else entries
        )
        for index, entry in enumerate(progress):
            where = f"{section}[{index}]"
            try:
                if not isinstance(entry, dict):
                    raise UserError("it is not an object")
                if "id" in entry:
                    where += f" (id {entry['id']!r})"
                self.where = where = entry.get(WHERE) or where
                yield parse(entry)
            except (AttributeError, KeyError, TypeError, ValueError, OverflowError) as error:
                cause = f"{error} is missing" if isinstance(error, KeyError) else error
                self.found.append(f"{where}: {cause}")

    def report(self) -> None:
        """Raises if there are any. Each kind is shown, however many there are of another."""
        self.found = list(dict.fromkeys(self.found))
        shown: Counter[str] = Counter()
        lines = []
        for fault in self.found:
            kind = " ".join(filter(str.isalpha, fault.partition(": ")[2].split()))
            shown[kind] += 1
            if shown[kind] <= _SHOWN_OF_A_KIND:
                lines.append(fault)
        if lines:
            more = len(self.found) - len(lines)
            tail = f"\n  ... and {more} more like these" if more else ""
            raise UserError(
                f"{self.source} has {len(self.found)} faults:{listing(lines, 100)}{tail}"
            )


class ImageFile(NamedTuple):
    entry: dict
    path: Path
    header: Header
    is_turned: bool  # whether the entry states the size from before the EXIF turn


class Box(NamedTuple):
    """An annotation or a result, with what its ids refer to."""

    entry: dict
    bbox: list[float]  # the upright x, y, width, height
    score: float | None
    image: ImageFile
    category: Category


class Records:
    """The `images` and `categories` of `header`, and the boxes that refer to them.

    Args:
        unknown_hint: ends the message about an id that `header` lacks.
    """

    def __init__(self, header: Any, source: str, locate: Locate, unknown_hint: str = "") -> None:
        for section in ("images", "categories"):
            if not isinstance(header, dict) or not isinstance(header.get(section), list):
                raise UserError(
                    f"{source} is not a COCO annotation file: it has no list `{section}`"
                )
        self.locate, self.unknown_hint = locate, unknown_hint
        self.faults, self.conventions = Faults(source), ConventionCheck()
        # Label Studio states a photograph's size as it is stored, but its boxes are upright.
        self.may_be_turned = is_from_label_studio(header)
        self.categories = self._by_id("categories", header["categories"], _category)
        self.images = self._by_id("images", header["images"], lambda entry: entry)
        self._files: dict[str, ImageFile | None] = {}
        self._used: dict[str, Category] = {}

    def _by_id(self, section: str, entries: list, parse: Callable[[dict], dict]) -> dict[str, Any]:
        """An entry that has a fault stands as None, so that its boxes add no more."""
        table: dict[str, dict | None] = {}

        def add(entry: dict) -> None:
            if (key := id_key(entry["id"])) in table:
                raise UserError(f"the id is repeated from an earlier one of the {section}")
            table[key] = None
            table[key] = parse(entry)

        list(self.faults.each(section, entries, add))
        return table

    def file_of(self, entry: dict) -> ImageFile | None:
        """Of one of the `images`. It raises for a faulty one once, and gives None after that."""
        key = id_key(entry["id"])
        if key not in self._files:
            self._files[key] = None
            path = self.locate(entry["file_name"])
            height, width, _ = header = read_header(path)
            stated = (
                float(entry.get("width") or 0) or width,
                float(entry.get("height") or 0) or height,
            )
            differs = stated != (width, height)
            is_turned = differs and stated == (height, width) and is_exif_turned(path)
            if differs and not (is_turned and self.may_be_turned):
                turn = " when turned upright by its EXIF tag" if is_turned else ""
                raise UserError(
                    f"the size is {stated[0]:g}x{stated[1]:g}, but {path} is {width}x{height}{turn}"
                )
            self._files[key] = ImageFile(entry, path, header, is_turned)
        return self._files[key]

    def walk(self, section: str, entries: list, use: Callable[[Box], None]) -> None:
        """Calls `use` for each sound box. What it raises is a fault of that entry."""

        def visit(entry: dict) -> None:
            bbox = parse_box(entry)
            # A result may name its image in place of giving an id.
            image_id = entry[
                "image_id" if "image_id" in entry or "file_name" not in entry else "file_name"
            ]
            image = self._looked_up("image_id", image_id, self.images, "images")
            category = self._looked_up(
                "category_id", entry["category_id"], self.categories, "categories"
            )
            score = None if entry.get("score") is None else numbers([entry["score"]], "score")[0]
            if category and (file := self.file_of(image)):
                if file.is_turned and entry.get("segmentation"):
                    entry = _with_upright_polygons(entry, file.header)
                    bbox = parse_box(entry)
                self.conventions.add(bbox, entry, file.header[:2], self.faults.where)
                use(Box(entry, bbox, score, file, category))
                self._used[id_key(category["id"])] = category

        list(self.faults.each(section, entries, visit))

    def _looked_up(self, field: str, value: Any, table: dict[str, Any], section: str) -> Any:
        if (key := id_key(value)) not in table:
            raise UserError(f"{field} {value!r} is not among the {section}{self.unknown_hint}")
        return table[key]

    def report(self) -> None:
        """Raises for all faults, among them those that only the boxes together show."""
        self.faults.found += self.conventions.faults()
        # Classes are matched by name, so two that have objects cannot share one.
        by_name: dict[str, Category] = {}
        for category in sorted(self._used.values(), key=in_id_order):
            if (first := by_name.setdefault(category["name"], category)) is not category:
                ids = f"{first['id']!r} and {category['id']!r}"
                self.faults.found.append(f"categories: ids {ids} are both named {first['name']!r}")
        self.faults.report()


def _with_upright_polygons(entry: dict, header: Header) -> dict:
    """Label Studio multiplies an upright polygon's percentages by the size before the turn."""
    factors = (header.width / header.height, header.height / header.width)
    polygons = [
        [value * factors[index % 2] for index, value in enumerate(numbers(shape, "segmentation"))]
        for shape in entry["segmentation"]
    ]
    return entry | {"segmentation": polygons, "bbox": None}


def in_id_order(category: Category) -> tuple[float, str]:
    key = id_key(category["id"])
    return int(key) if key.removeprefix("-").isdecimal() else math.inf, key


def _category(entry: dict) -> Category:
    category = {"id": entry["id"], "name": category_name(entry)}
    if names := entry.get("keypoints"):
        category["keypoints"] = list(map(str, names))
    if pairs := entry.get("keypoint_flip_map"):
        category["keypoint_flip_map"] = [list(map(str, pair)) for pair in pairs]
    return category
