"""YOLO text: a file for each image, whose lines are a class number and fractions of the image."""

import logging
import os
import re
from collections import defaultdict
from functools import cached_property
from pathlib import Path
from typing import Any

import yaml

from ...errors import UserError, listing
from ...files import read_bytes, read_text
from ..checks import WHERE, Faults, under
from ..conventions import hull, numbers
from ..images import is_image, read_header
from .labels import ImageIndex, Labels, as_parts, split_named_in

logger = logging.getLogger(__name__)

_NAME_LISTS = ("classes.txt", "obj.names", "classes.names", "_darknet.labels")


class YoloLabels(Labels):
    """`pairs` holds each image's label file. An image without one has no objects."""

    def __init__(
        self,
        root: Path,
        split: str | None,
        pairs: dict[Path, Path | None],
        names: dict[int, str] | None,
        has_keypoints: bool = False,
        image_root: Path | None = None,
    ) -> None:
        self.image_root = image_root or root
        super().__init__(f"{root} ({split})" if split else str(root), split, under(self.image_root))
        self.root, self.pairs, self.names, self.has_keypoints = root, pairs, names, has_keypoints

    @cached_property
    def content(self) -> dict[str, list[dict]]:  # type: ignore[override]
        faults = Faults(self.source)
        images: list[dict] = []
        annotations: list[dict] = []

        def read(image: dict) -> None:
            path = self.locate(image["file_name"])
            image["height"], image["width"], _ = read_header(path)
            label = self.pairs[path]
            lines = read_text(label).splitlines() if label else []
            rows = [
                {WHERE: f"{label}:{k + 1}", "_line": k, "_text": x, "image_id": image["id"]}
                for k, x in enumerate(lines)
                if x.strip() and not x.lstrip().startswith("#")
            ]
            annotations.extend(faults.each("lines", rows, lambda x: self._parse(x, image)))

        for path in self.pairs:
            inside = path.is_relative_to(self.image_root)
            name = (path.relative_to(self.image_root) if inside else path).as_posix()
            images.append({"id": len(images) + 1, "file_name": name, WHERE: name})
        list(faults.each("images", images, read))
        faults.report()
        names = self.names or {k: str(k) for k in sorted({x["category_id"] for x in annotations})}
        categories = [{"id": k, "name": name} for k, name in names.items()]
        return {"images": images, "annotations": annotations, "categories": categories}

    def _parse(self, entry: dict, image: dict) -> dict:
        label, *values = numbers(entry["_text"].split(), "the line")
        if self.has_keypoints:
            values = values[:4]
        if len(values) % 2:
            entry["score"] = values.pop()
        if len(values) < 4 or not 0 <= entry.get("score", 0) <= 1:
            raise UserError("a line must be a class and then cx cy w h, or a polygon's points")
        if not label.is_integer() or label < 0 or (self.names and label not in self.names):
            raise UserError(f"class {label:g} is not among the {len(self.names or ())} named")
        if max(values) > 1.5:
            raise UserError("the numbers seem to be pixels, but must be fractions of the image")
        pixels = [x * image["height" if k % 2 else "width"] for k, x in enumerate(values)]
        if len(values) == 4:
            x, y, width, height = pixels
            entry["bbox"] = [x - width / 2, y - height / 2, width, height]
        else:
            entry.update(bbox=hull(pixels), segmentation=[pixels])
        return entry | {"category_id": int(label), "_given": (entry["bbox"], entry.get("score"))}

    def can_move(self, entry: dict) -> bool:
        return "segmentation" not in entry

    def files(self) -> dict[Path, bytes]:
        by_image: dict[int, dict[int, dict]] = defaultdict(dict)
        for entry in self.content["annotations"]:
            by_image[entry["image_id"]][entry["_line"]] = entry
        files = {}
        for image, label in zip(self.content["images"], self.pairs.values(), strict=True):
            if label:
                entries = by_image[image["id"]]
                lines = [
                    _rewritten(x, entries[k], image) if k in entries else x
                    for k, x in enumerate(read_text(label).splitlines(keepends=True))
                    if k in entries or not x.strip() or x.lstrip().startswith("#")
                ]
                inside = label.is_relative_to(self.root)
                name = label.relative_to(self.root) if inside else Path(*label.parts[-3:])
                files[name] = "".join(lines).encode()
        return files


def _rewritten(line: str, entry: dict, image: dict) -> str:
    if entry["_given"] == (entry["bbox"], entry.get("score")):
        return line
    words, (x, y, width, height) = line.split(), entry["bbox"]
    if "segmentation" not in entry:
        box = [x + width / 2, y + height / 2, width, height]
        words[1:5] = [f"{v / image['height' if k % 2 else 'width']:.6f}" for k, v in enumerate(box)]
    if "score" in entry:
        words[-1] = f"{entry['score']:.6f}"
    return " ".join(words) + line[len(line.rstrip()) :]


def descriptions(files: list[Path]) -> list[Path]:
    """Ultralytics' data.yaml, under any name."""
    candidates = (x for x in files if x.suffix.lower() in (".yaml", ".yml"))

    def has_names(path: Path) -> bool:
        text = read_bytes(path).decode("ascii", "ignore").replace("\0", "")  # as in UTF-16
        return bool(re.search(r"(^|[\r\n])names\s*:", text))

    return list(filter(has_names, candidates))


def label_files(files: list[Path], index: ImageIndex) -> list[Path]:
    return [x for x in files if x.suffix.lower() == ".txt" and x.stem in index.by_stem]


def find_yolo(
    root: Path, files: list[Path], index: ImageIndex, description: Path | None
) -> list[Labels]:
    """The label `files` under `root`, and their images in `index`."""
    settings = _settings(description) if description else {}
    names = _names(settings.get("names"), files, description)
    if listed := {x: settings[x] for x in ("train", "val", "test") if settings.get(x)}:
        assert description is not None
        splits = {
            x: _listed(y, settings.get("path"), description, index) for x, y in listed.items()
        }
        if not splits.get("train", True):
            raise UserError(f"{description}: there are no images at train: {listed['train']}")
    else:
        splits = defaultdict(list)
        for image in index.images:
            splits[split_named_in(image.parent.relative_to(index.root))].append(image)  # type: ignore[index]

    pairs = _pairs(root, files, index)

    def paired(images: list[Path]) -> dict[Path, Path | None]:
        return {x: pairs.get(x) if x.is_relative_to(index.root) else _beside(x) for x in images}

    return [
        YoloLabels(root, split, paired(images), names, "kpt_shape" in settings, index.root)
        for split, images in splits.items()
        if images
    ]  # fmt: skip


def _settings(description: Path) -> dict[str, Any]:
    try:
        # Every value stays text, so that a class named "no" or "01" keeps its name.
        settings = yaml.load(read_bytes(description), yaml.BaseLoader)
    except yaml.YAMLError as error:
        raise UserError(f"cannot read {description}: {error}") from error
    if not isinstance(settings, dict) or not isinstance(settings.get("names"), list | dict):
        raise UserError(f"{description} needs `names`, as a list or a map from class numbers")
    return {"val": settings.get("valid")} | settings


def _names(given: Any, files: list[Path], description: Path | None) -> dict[int, str] | None:
    """The description has the last word on spelling, but no list may number a name otherwise."""
    lists = {
        x: dict(enumerate(map(str.strip, read_text(x).rstrip().splitlines())))
        for x in sorted((x for x in files if x.name in _NAME_LISTS), key=lambda x: len(x.parts))
    }
    if description:
        items = enumerate(given) if isinstance(given, list) else given.items()
        if not all(str(k).isdecimal() for k in (given if isinstance(given, dict) else [])):
            raise UserError(f"{description}: the keys of `names` must be class numbers")
        lists = {description: {int(k): str(name).strip() for k, name in items}} | lists
    if not lists:
        return None
    (source, names), *others = lists.items()
    positions = {name: k for k, name in names.items()}
    for path, other in others:
        if moved := [x for k, x in other.items() if positions.get(x, k) != k and names.get(k) != x]:
            raise UserError(f"{source} and {path} give the class {moved[0]!r} different numbers")
    return names


def _listed(entries: Any, base: Any, description: Path, index: ImageIndex) -> list[Path]:
    """The images of one split: folders, or text files that list them."""
    images: list[Path] = []
    for entry in entries if isinstance(entries, list) else [entries]:
        path = _resolved(as_parts(entry), as_parts(base or "."), description.parent)
        if path is None:
            logger.warning(f"{description}: {entry} is not there")
        elif is_image(path):
            images.append(path)
        elif path.is_dir():
            inside = [x for x in index.images if x.is_relative_to(path)]
            images += inside or ImageIndex.of(path).images
        else:
            images += [index.named(x, path) for x in read_text(path).splitlines() if x.strip()]
    return list(dict.fromkeys(images))


def _resolved(parts: tuple[str, ...], base: tuple[str, ...], folder: Path) -> Path | None:
    """As written, or else by the longest end of the path that exists beside the description."""
    written = folder.joinpath(*base, *parts)
    ends = [folder.joinpath(*parts[k:]) for k, x in enumerate(parts) if x not in ("/", "..")]
    is_absolute = "/" in (*base[:1], *parts[:1])
    # The last part alone, such as "images", would fit another split's folder.
    ends = ends[:-1] if len(ends) > 1 and split_named_in(Path(parts[-1])) is None else ends
    found = (x for x in ([*ends, written] if is_absolute else [written, *ends]) if x.exists())
    return next((Path(os.path.normpath(x)) for x in found), None)


def _pairs(root: Path, files: list[Path], index: ImageIndex) -> dict[Path, Path]:
    pairs: dict[Path, Path] = {}
    faults = Faults(str(root))

    def pair(entry: dict) -> None:
        label = entry["path"]
        image = index.nearest(index.by_stem[label.stem], index.root / label.relative_to(root))
        if pairs.setdefault(image, label) != label:
            raise UserError(f"{pairs[image]} also labels {image}")

    labels = label_files(files, index)
    list(faults.each("labels", [{"path": x, WHERE: str(x)} for x in labels], pair))
    faults.report()
    folders, paired = {x.parent for x in labels}, set(labels)
    strays = [
        x
        for x in files
        if x.suffix == ".txt" and x.parent in folders and x not in paired
        if re.match(rb"\d+(\s+[\d.]+){4}", read_bytes(x))
    ]
    if strays:
        logger.warning(f"These label files have no image, and are left out:{listing(strays, 5)}")
    return pairs


def _beside(image: Path) -> Path | None:
    """Ultralytics' rule, for images outside the export."""
    head, found, tail = image.with_suffix(".txt").as_posix().rpartition("/images/")
    label = Path(f"{head}/labels/{tail}" if found else tail)
    return label if label.is_file() else None
