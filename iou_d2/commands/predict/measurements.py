"""A table of each object's size and place, for a spreadsheet."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ...masks import Patch
from ...masks.outlines import Shape, measure
from .frames import Findings, Found
from .names import OutputNames

# A spreadsheet would run the first kind as a formula, and turn the second into a number or a date.
_NO_PLAIN_TEXT = re.compile(r"\s*[=+\-@].*|[\t\r].*|[\d\s.,:/%eE-]*\d[\s.%]*", re.DOTALL)
_DIGITS = 6


class Unit(NamedTuple):
    name: str = "px"
    pixel_size: float = 1.0


def measurements_csv(
    findings: Findings, names: OutputNames, class_names: Sequence[str], unit: Unit
) -> bytes:
    """The findings must have masks."""
    header = ["file_name", "frame", "class", "score", *Shape._fields, "unit", "on_border"]
    rows = (
        [names.file_name(source), number, class_names[result["category_id"]], *figures]
        for source, frames in findings.items()
        for number, found in frames.items()
        for result in found.results
        if (figures := _figures(result, found, unit))
    )
    return as_csv([header, *rows])


def as_csv(rows: Iterable[Sequence[object]]) -> bytes:
    """Text stays text. Excel takes a file for UTF-8 only if it has the byte order mark."""
    table = io.StringIO()
    csv.writer(table, quoting=csv.QUOTE_STRINGS).writerows(map(_cell, row) for row in rows)
    return table.getvalue().encode("utf-8-sig", "backslashreplace")


def _cell(value: object) -> object:
    if isinstance(value, float):
        return float(f"{value:.{_DIGITS}g}")
    return f"'{value}" if isinstance(value, str) and _NO_PLAIN_TEXT.fullmatch(value) else value


def _figures(result: dict, found: Found, unit: Unit) -> list:
    patch = Patch.of(result["segmentation"], (found.height, found.width))
    if not patch.area:
        return [result["score"], 0, *[None] * (len(Shape._fields) - 1), unit.name, None]
    area, *lengths = measure(patch)
    rows, columns = patch.region
    on_border = (
        not (patch.x and patch.y) or rows.stop == found.height or columns.stop == found.width
    )
    scaled = [area * unit.pixel_size**2, *(length * unit.pixel_size for length in lengths)]
    return [result["score"], *scaled, unit.name, int(on_border)]
