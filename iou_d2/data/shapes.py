"""A generated data set with exact boxes: shaded shapes on a mottled background."""

from pathlib import Path

import cv2
import numpy as np

from ..files import write_json
from .images import write_image

# Each outline is given by its corners' angles on a circle.
_SHAPES = {
    "ellipse": np.linspace(0, 2 * np.pi, 48, endpoint=False),
    "rectangle": np.pi / 4 + np.arange(4) * np.pi / 2,
    "triangle": np.arange(3) * 2 * np.pi / 3,
}


def generate(folder: Path, name: str, count: int, seed: int, side: int = 128) -> Path:
    """Writes `count` images to `folder` and returns their COCO file, `name`.json, with masks."""
    rng = np.random.default_rng(seed)
    images: list[dict] = []
    annotations: list[dict] = []
    for image_id in range(1, count + 1):
        mottle = rng.uniform(60, 140, (5, 5, 3)).astype(np.float32)
        canvas = (
            cv2.resize(mottle, (side, side), interpolation=cv2.INTER_CUBIC)
            .clip(0, 255)
            .astype(np.uint8)
        )
        # One shape to a quarter of the image keeps each mostly visible.
        for quarter in rng.permutation(4)[: rng.integers(2, 5)]:
            label = int(rng.integers(len(_SHAPES)))
            centre = (np.array(divmod(quarter, 2)) / 2 + rng.uniform(0.2, 0.3, 2)) * side
            outline = _outline(list(_SHAPES.values())[label], centre, side, rng)
            colour = np.where(rng.permutation([0, 1, int(rng.integers(2))]), 230, 30) + rng.uniform(
                -25, 25, 3
            )
            cv2.fillPoly(
                canvas,
                [np.round(16 * (outline - 0.5)).astype(np.int32)],
                colour.tolist(),
                cv2.LINE_AA,
                4,
            )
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
        noisy = (canvas + rng.normal(0, 6, canvas.shape)).clip(0, 255).astype(np.uint8)
        images.append(
            {
                "id": image_id,
                "file_name": f"{name}_{image_id:04d}.png",
                "height": side,
                "width": side,
            }
        )
        write_image(folder / images[-1]["file_name"], noisy)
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
