"""Charts of {"x": [...], "series": {name: [...]}}, as PNG files in memory."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure

_STYLE: Any = {
    "text.parse_math": False,  # class names are text, dollar signs included
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.alpha": 0.3,
    "legend.frameon": False,
}


@contextmanager
def canvas(file: io.BytesIO, width: float = 5.6, height: float = 3.6) -> Iterator[Figure]:
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")
        figure = Figure((width, height), dpi=130, layout="constrained")
        yield figure
        figure.savefig(file, format="png")


def lines(data: dict, x_label: str, y_label: str, diagonal: bool = False) -> bytes:
    with canvas(file := io.BytesIO()) as figure:
        axes = figure.subplots()
        for name, values in data["series"].items():
            axes.plot(data["x"], np.array(values, float), marker="o", markersize=3, label=name)
        if diagonal:
            axes.plot(data["x"], data["x"], ":", color="grey", label="unchanged")
        axes.set(xlabel=x_label, ylabel=y_label)
        axes.legend()
    return file.getvalue()


def confidence_clouds(data: dict) -> bytes:
    with canvas(file := io.BytesIO()) as figure:
        panels = figure.subplots(1, len(data["series"]), squeeze=False)[0]
        for axes, (name, values) in zip(panels, data["series"].items(), strict=True):
            axes.scatter(data["x"], values, s=4, alpha=0.3, linewidths=0)
            if name == "predicted IoU":
                axes.axline((1, 1), slope=1, linestyle=":", color="grey")
            axes.set(xlabel="true IoU", ylabel=name, title=f"r = {data['pearson'][name]:.2f}")
    return file.getvalue()


def dots(rows: list[str], panels: dict[str, list[list[float]]]) -> bytes:
    """For each panel and row, a dot for each value and a bar at their mean."""
    with canvas(file := io.BytesIO(), 2.4 + 2.2 * len(panels), 1 + 0.32 * len(rows)) as figure:
        all_axes = figure.subplots(1, len(panels), sharey=True, squeeze=False)[0]
        for axes, (title, values) in zip(all_axes, panels.items(), strict=True):
            axes.axvline(np.mean(values[0]), color="grey", linestyle=":")
            for row, points in enumerate(values):
                axes.scatter(points, [row] * len(points), s=16, color="C0", alpha=0.6, linewidths=0)
                axes.scatter(np.mean(points), row, s=120, color="C1", marker="|")
            axes.set_title(title, fontsize=10)
        all_axes[0].set_yticks(range(len(rows)), rows)
        all_axes[0].set_ylim(len(rows) - 0.5, -0.5)
    return file.getvalue()


def matrix(data: dict) -> bytes:
    """Counts, shaded by their share of the row."""
    counts, labels = np.array(data["counts"]), [label[:24] for label in data["labels"]]
    shares = counts / counts.sum(1, keepdims=True).clip(1)
    with canvas(file := io.BytesIO(), 5.6, 4.4) as figure:
        axes = figure.subplots()
        axes.imshow(shares, cmap="Blues", vmin=0, vmax=1, aspect="auto")
        size = min(9, 110 / len(labels))
        for row, column in zip(*counts.nonzero(), strict=True):
            colour = "white" if shares[row, column] > 0.5 else "black"
            axes.text(
                column, row, counts[row, column], ha="center", va="center", c=colour, size=size
            )
        axes.set_xticks(range(len(labels)), labels, rotation=45, ha="right", size=size)
        axes.set_yticks(range(len(labels)), labels, size=size)
        axes.set(xlabel="detected as", ylabel="labelled as")
        axes.grid(False)
    return file.getvalue()
