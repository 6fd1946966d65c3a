"""A generated data set with exact boxes: shaded shapes on a mottled background."""

from pathlib import Path

import cv2
import numpy as np

from ..files import write_json
from .images import encode_image

# Each outline is given by its corners' angles on a circle.
_SHAPES = {
    "ellipse": np.linspace(0, 2 * np.pi, 48, endpoint=False),
    "rectangle": np.pi / 4 + np.arange(4) * np.pi / 2,
    "triangle": np.arange(3) * 2 * np.pi / 3,
}


def draw(rng: np.random.Generator, side: int) -> tuple[np.ndarray, list[tuple[int, np.ndarray]]]:
    """An image, and the class and [corners, 2] outline of each shape in it."""
    mottle = rng.uniform(60, 140, (5, 5, 3)).astype(np.float32)
    canvas = (
        cv2.resize(mottle, (side, side), interpolation=cv2.INTER_CUBIC)
        .clip(0, 255)
        .astype(np.uint8)
    )
    shapes = []
    # One shape to a quarter of the image keeps each mostly visible.
    for quarter in rng.permutation(4)[: rng.integers(2, 5)]:
        label = int(rng.integers(len(_SHAPES)))
        centre = (np.array(divmod(quarter, 2)) / 2 + rng.uniform(0.2, 0.3, 2)) * side
        outline = _outline(list(_SHAPES.values())[label], centre, side, rng)
        bright = rng.permutation([0, 1, int(rng.integers(2))])
        colour = np.where(bright, 230, 30) + rng.uniform(-25, 25, 3)
        points = np.round(16 * (outline - 0.5)).astype(np.int32)
        cv2.fillPoly(canvas, [points], colour.tolist(), cv2.LINE_AA, 4)
        shapes.append((label, outline))
    return (canvas + rng.normal(0, 6, canvas.shape)).clip(0, 255).astype(np.uint8), shapes


def generate(folder: Path, name: str, count: int, seed: int, side: int = 128) -> Path:
    """Writes `count` images to `folder` and returns their COCO file, `name`.json, with masks."""
    folder.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(seed)
    images: list[dict] = []
    annotations: list[dict] = []
    for image_id in range(1, count + 1):
        pixels, shapes = draw(rng, side)
        file_name = f"{name}_{image_id:04d}.png"
        (folder / file_name).write_bytes(encode_image(pixels, ".png"))
        images.append({"id": image_id, "file_name": file_name, "height": side, "width": side})
        for label, outline in shapes:
            low, size = outline.min(0), np.ptp(outline, axis=0)
            annotations.append(
                {
                    "id": len(annotations) + 1,
                    "image_id": image_id,
                    "category_id": label + 1,
                    "bbox": [*low.tolist(), *size.tolist()],
                    "area": float(size.prod()),
                    "iscrowd": 0,
                    "segmentation": [outline.flatten().tolist()],
                }
            )
    categories = [{"id": k, "name": shape} for k, shape in enumerate(_SHAPES, 1)]
    content = {"info": {}, "images": images, "annotations": annotations, "categories": categories}
    write_json(folder / f"{name}.json", content)
    return folder / f"{name}.json"


def _outline(
    angles: np.ndarray, centre: np.ndarray, side: int, rng: np.random.Generator
) -> np.ndarray:
    """[corners, 2]: stretched, turned, and inside the image."""
    turn = rng.uniform(0, 2 * np.pi)
    points = np.column_stack([np.cos(angles), np.sin(angles)]) * rng.uniform(0.1, 0.2, 2) * side
    return points @ np.array([[np.cos(turn), np.sin(turn)], [-np.sin(turn), np.cos(turn)]]) + centre
