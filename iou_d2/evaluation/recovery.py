"""How well a refiner brings loosened annotations back."""

import zlib
from typing import Any

import torch
from detectron2.evaluation import DatasetEvaluator
from detectron2.structures import Boxes
from detectron2.utils import comm

from ..data.mapper import ImageMapper, boxes_of
from ..errors import UserError
from ..modeling.boxes import clip, iou, sides


class LooseningMapper(ImageMapper):
    """Gives `instances` whose edges have moved by Gaussian `noise`, as a fraction of the side.

    The annotations themselves are in `true_boxes`. An image is loosened the same way every time.
    """

    def __init__(self, *, noise: float = 0.1, **mapper: Any) -> None:
        super().__init__(**mapper)
        self.noise = noise

    def __call__(self, record: dict) -> dict:
        inputs = super().__call__(record)
        instances = boxes_of(record["annotations"], (inputs["height"], inputs["width"]))
        truth = instances.gt_boxes.tensor
        rng = torch.Generator().manual_seed(zlib.crc32(truth.numpy().tobytes()))
        shifts = (self.noise * torch.randn(truth.shape, generator=rng)).clamp(-0.4, 0.4)
        instances.gt_boxes = Boxes(clip(truth + shifts * sides(truth), instances.image_size))
        return inputs | {"instances": instances, "true_boxes": truth}


class RecoveryScorer(DatasetEvaluator):
    """The mean IoU with the annotations, before and after, and the share that improved."""

    def reset(self) -> None:
        self.ious = [torch.zeros(2, 0)]

    def process(self, inputs: list[dict], outputs: list[dict]) -> None:
        for given, output in zip(inputs, outputs, strict=True):
            boxes = [
                given["instances"].gt_boxes.tensor,
                output["instances"].pred_boxes.tensor.cpu(),
            ]
            self.ious.append(iou(torch.stack(boxes), given["true_boxes"]))

    def evaluate(self) -> dict[str, dict[str, float]]:
        shares = comm.gather(torch.cat(self.ious, 1))
        if not comm.is_main_process():
            return {}
        before, after = torch.cat(shares, 1)
        if not len(before):
            raise UserError("the validation data has no objects to evaluate on")
        figures = {
            "IoU_loosened": before,
            "IoU_refined": after,
            "improved": (after > before).float(),
        }
        return {"recovery": {name: values.mean().item() for name, values in figures.items()}}
