"""Pictures of boxes and masks, on BGR arrays."""

from collections.abc import Iterable, Sequence

import cv2
import numpy as np

from .masks import Patch
from .masks.outlines import rings

# BGR. The orange and blue stay apart under the common kinds of colour blindness.
BEFORE, AFTER, TRUTH = (0, 140, 255), (255, 170, 40), (255, 255, 255)
# A close-up shows this many times its boxes' extent, so that the object's edges have a background,
# and never so few pixels that nothing can be made out.
_CLOSE_UP_SPAN, _LEAST_SPAN = 1.3, 8
# Text is as high as this share of an image's longer side, but stays readable in a small one.
_TEXT_SHARE, _LEAST_TEXT = 1 / 80, 9
_TINT = 0.3  # of a mask's colour, through which its object stays visible


def draw_boxes(
    image: np.ndarray, boxes: Iterable[Sequence[float]], colour: tuple, thickness: int = 1
) -> None:
    """In place, to a sixteenth of a pixel."""
    for box in boxes:
        x1, y1, x2, y2 = (round(16 * np.clip(value - 0.5, -1e5, 1e5)) for value in box)
        cv2.rectangle(image, (x1, y1), (x2, y2), colour, thickness, cv2.LINE_AA, shift=4)


def draw_outline(
    image: np.ndarray,
    mask: Patch,
    colour: tuple,
    zoom: float = 1.0,
    shift: np.ndarray | float = 0.0,
) -> None:
    """In place, on a copy of the mask's image that was enlarged by `zoom` and then shifted."""
    points = [np.round(16 * (zoom * ring + shift - 0.5)).astype(np.int32) for ring in rings(mask)]
    cv2.polylines(image, points, True, colour, 1, cv2.LINE_AA, shift=4)


def close_up(
    image: np.ndarray,
    before: Sequence[float],
    after: Sequence[float],
    truth: Sequence[float] | None = None,
    caption: str = "",
    side: int = 240,
    masks: Sequence[Patch | None] = (),
) -> np.ndarray:
    """A square around one box before and after refinement, above an ASCII caption.

    `masks` go with the boxes, in the same order.
    """
    shown = [before, after] if truth is None else [before, after, truth]
    boxes = np.array(shown, float).reshape(-1, 2, 2)
    low, high = boxes[:, 0].min(0), boxes[:, 1].max(0)
    zoom = side / max(_CLOSE_UP_SPAN * (high - low).max(), _LEAST_SPAN)
    shift = side / 2 - zoom * (low + high) / 2
    # OpenCV puts coordinates at pixel centres, and boxes put them at pixel corners.
    matrix = np.column_stack([zoom * np.eye(2), shift + (zoom - 1) / 2])
    tile = cv2.warpAffine(image, matrix, (side, side), flags=cv2.INTER_CUBIC)
    zoomed = (zoom * boxes + shift).reshape(-1, 4)
    draw_boxes(tile, zoomed[2:], TRUTH)
    draw_boxes(tile, zoomed[:1], BEFORE, 2)
    draw_boxes(tile, zoomed[1:2], AFTER, 2)
    for mask, colour in zip(masks, (BEFORE, AFTER, TRUTH), strict=False):
        if mask is not None:
            draw_outline(tile, mask, colour, zoom, shift)
    return np.vstack([tile, _text_strip(side, [(caption, TRUTH)])]) if caption else tile


def gallery(tiles: Sequence[np.ndarray], with_truth: bool, columns: int = 4) -> np.ndarray:
    """Close-ups in a grid, under a legend."""
    padded = [cv2.copyMakeBorder(tile, 2, 2, 2, 2, cv2.BORDER_CONSTANT) for tile in tiles]
    padded += [np.zeros_like(padded[0])] * (-len(padded) % columns)
    grid = np.vstack([np.hstack(padded[k : k + columns]) for k in range(0, len(padded), columns)])
    legend = [("before", BEFORE), ("after", AFTER)]
    if with_truth:
        legend.append(("ground truth", TRUTH))
    return np.vstack([_text_strip(grid.shape[1], legend), grid])


def _text_strip(width: int, words: Sequence[tuple[str, tuple]]) -> np.ndarray:
    strip, x, font = np.zeros((26, width, 3), np.uint8), 6, cv2.FONT_HERSHEY_SIMPLEX
    for words_here, colour in words:
        text = _one_line(words_here)  # OpenCV crashes on a name that is not UTF-8
        cv2.putText(strip, text, (x, 18), font, 0.5, colour, 1, cv2.LINE_AA)
        x += cv2.getTextSize(text, font, 0.5, 1)[0][0] + 20
    return strip


def labelled(
    image: np.ndarray,
    boxes: np.ndarray,
    classes: Sequence[int],
    notes: Sequence[Sequence[str]],
    names: Sequence[str],
    masks: Sequence[Patch] = (),
) -> np.ndarray:
    """A copy with objects coloured by class, under a legend. Pillow writes: OpenCV has only ASCII.

    Each box gets as many of its `notes` as fit its width, so that text never hides its neighbours.
    """
    from matplotlib import colormaps, font_manager
    from PIL import Image, ImageDraw, ImageFont

    size = max(_LEAST_TEXT, round(max(image.shape) * _TEXT_SHARE))
    font = ImageFont.truetype(font_manager.findfont("DejaVu Sans"), size)
    colours = {k: tuple(round(255 * x) for x in colormaps["tab10"](k % 10)[2::-1]) for k in classes}
    image = image.copy()
    for mask, label in zip(masks, classes, strict=False):
        part = image[mask.region]
        part[mask.pixels] = (1 - _TINT) * part[mask.pixels] + _TINT * np.array(colours[label])
        draw_outline(image, mask, colours[label])
    canvas = Image.fromarray(image)
    pen = ImageDraw.Draw(canvas)

    def write(corner: tuple[float, float], text: str, label: int) -> float:
        area = pen.textbbox(corner, text, font)
        pen.rectangle(area, fill=colours[label])
        pen.text(corner, text, "white", font)
        return area[2]

    left = 2.0
    for label in sorted(colours):
        left = write((left, 0), _one_line(names[label]), label) + size / 2
    rows = list(zip(boxes.tolist(), classes, notes, strict=True))[::-1]
    for box, label, words in rows:
        texts = (_one_line(" ".join(words[:count])) for count in range(len(words), 0, -1))
        if text := next((x for x in texts if font.getlength(x) <= box[2] - box[0]), None):
            write((box[0], max(0, box[1] - size - 2)), text, label)
    for box, label, _ in rows:
        pen.rectangle(box, outline=colours[label], width=max(1, size // 6))
    return np.asarray(canvas)


def _one_line(text: str) -> str:
    return " ".join(text.encode(errors="replace").decode().split())
