"""Pictures of boxes, on BGR arrays."""

from collections.abc import Iterable, Sequence

import cv2
import numpy as np

# BGR. The orange and blue stay apart under the common kinds of colour blindness.
BEFORE, AFTER, TRUTH = (0, 140, 255), (255, 170, 40), (255, 255, 255)
# A close-up shows this many times its boxes' extent, so that the object's edges have a background,
# and never so few pixels that nothing can be made out.
_CLOSE_UP_SPAN, _LEAST_SPAN = 1.3, 8
# Text is as high as this share of an image's longer side, but stays readable in a small one.
_TEXT_SHARE, _LEAST_TEXT = 1 / 80, 9


def draw_boxes(
    image: np.ndarray, boxes: Iterable[Sequence[float]], colour: tuple, thickness: int = 1
) -> None:
    """In place, to a sixteenth of a pixel."""
    for box in boxes:
        x1, y1, x2, y2 = (round(16 * np.clip(value - 0.5, -1e5, 1e5)) for value in box)
        cv2.rectangle(image, (x1, y1), (x2, y2), colour, thickness, cv2.LINE_AA, shift=4)


def close_up(
    image: np.ndarray,
    before: Sequence[float],
    after: Sequence[float],
    truth: Sequence[float] | None = None,
    caption: str = "",
    side: int = 240,
) -> np.ndarray:
    """A square around one box before and after refinement, above an ASCII caption."""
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
) -> np.ndarray:
    """A copy with boxes coloured by class, under a legend. Pillow draws: OpenCV has only ASCII.

    Each box gets as many of its `notes` as fit its width, so that text never hides its neighbours.
    """
    from matplotlib import colormaps, font_manager
    from PIL import Image, ImageDraw, ImageFont

    size = max(_LEAST_TEXT, round(max(image.shape) * _TEXT_SHARE))
    font = ImageFont.truetype(font_manager.findfont("DejaVu Sans"), size)
    canvas = Image.fromarray(image)
    pen = ImageDraw.Draw(canvas)
    colours = {k: tuple(round(255 * x) for x in colormaps["tab10"](k % 10)[2::-1]) for k in classes}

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
