"""How well a refiner brings loosened annotations back."""

import zlib
from typing import Any, NamedTuple

import torch
from detectron2.evaluation import DatasetEvaluator
from detectron2.structures import Boxes
from detectron2.utils import comm
from torch import Tensor

from ..data.dataset import Dataset
from ..data.mapper import ImageMapper, boxes_of
from ..errors import UserError
from ..masks import Patch
from ..modeling.boxes import clip, iou, sides
from .evaluator import to_results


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


class _Recovered(NamedTuple):
    """Of one image."""

    ious: Tensor  # [2, R]: before and after
    mask_ious: list[float]
    results: list[dict]


class RecoveryScorer(DatasetEvaluator):
    """The mean IoU with the annotations before and after, the share that improved, and any masks'.

    Attributes:
        by_record: as `CocoScorer`'s, if it has the `dataset`.
    """

    def __init__(self, dataset: Dataset | None = None) -> None:
        self.dataset = dataset
        self.reset()

    def reset(self) -> None:
        self.images: dict[str, _Recovered] = {}
        self.by_record: list[list[dict]] = []

    def process(self, inputs: list[dict], outputs: list[dict]) -> None:
        for image, output in zip(inputs, outputs, strict=True):
            given, moved = image["instances"], output["instances"].to("cpu")
            boxes = torch.stack([given.gt_boxes.tensor, moved.pred_boxes.tensor])
            mask_ious = []
            if moved.has("pred_masks"):
                pairs = zip(moved.pred_masks.patches, given.gt_segmentations, strict=True)
                size = moved.image_size
                mask_ious = [patch.iou(Patch.of(shape, size)) for patch, shape in pairs if shape]
                moved.remove("pred_masks")
            moved.pred_classes, moved.scores = given.gt_classes, torch.ones(len(given))
            ious = iou(boxes, image["true_boxes"])
            self.images[image["file_name"]] = _Recovered(ious, mask_ious, to_results(moved))

    def evaluate(self) -> dict[str, dict[str, float]]:
        images = {name: own for share in comm.gather(self.images) for name, own in share.items()}
        if not comm.is_main_process():
            return {}
        names = [record["file_name"] for record in self.dataset.records] if self.dataset else []
        self.by_record = [images[name].results if name in images else [] for name in names]
        before, after = torch.cat([torch.zeros(2, 0), *(own.ious for own in images.values())], 1)
        if not len(before):
            raise UserError("the validation data has no objects to evaluate on")
        figures = {
            "IoU_loosened": before,
            "IoU_refined": after,
            "improved": (after > before).float(),
        }
        if mask_ious := [value for own in images.values() for value in own.mask_ious]:
            figures["mask_IoU"] = torch.tensor(mask_ious)
        return {"recovery": {name: values.mean().item() for name, values in figures.items()}}
