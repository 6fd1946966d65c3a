"""Zoom: PrRoIPool crops each box from the full-size image, and a network moves its edges."""

import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from detectron2.structures import Boxes, Instances
from torch import Tensor, nn
from torch.nn import functional as F

from ...checkpoint.migrations import rename_tensors
from ..boxes import clip, enclosing, extent, in_chunks, is_valid, rows_where, sides, widened
from .cropping import CROPS, Cropper, original_objects
from .jitter import MIN_SIDE, ZoomJitter
from .losses import zoom_losses
from .mask_head import MaskMaps
from .masks import UNDRAWN, UndrawnMasks
from .network import ZoomNetwork
from .rescoring import Rescoring
from .samples import Samples

# Crops in one pass. A CPU is fastest while their activations fit its cache.
_CHUNK, _CHUNK_ELSEWHERE = {"cpu": 32, "cuda": 512}, 128
# Each training object marks one of its class's buckets, always the same. The share that is marked
# is 1 - exp(-objects / buckets), however often training repeats them: the class's reliability.
_BUCKETS = 64
# A box moves by its class probability and its class's reliability to these powers. They are low,
# so that only a real doubt holds a box back.
_RECOGNITION_POWER, _RELIABILITY_POWER = 0.35, 0.25


class Zoom(nn.Module):
    """Needs no detector, in training or at test. Images are [3, H, W], and stay on the CPU.

    Args:
        lessons: draws the boxes to train on.
        min_score: detections that score less are not looked at, which saves their time. Their
            masks are their boxes.
    """

    class_counts: Tensor  # [classes]: the objects that training has met, repeats included
    object_buckets: Tensor  # [classes, buckets]

    def __init__(
        self,
        *,
        network: ZoomNetwork,
        lessons: ZoomJitter,
        rescoring: Rescoring,
        min_score: float = 0.12,
    ) -> None:
        super().__init__()
        self.network, self.lessons, self.rescoring = network, lessons, rescoring
        self.min_score = min_score
        classes = len(network.class_embedding)
        self.register_buffer("class_counts", torch.zeros(classes))
        self.register_buffer("object_buckets", torch.zeros(classes, _BUCKETS))
        self.register_load_state_dict_pre_hook(_migrate)

    @property
    def device(self) -> torch.device:
        return self.class_counts.device

    @property
    def cropper(self) -> Cropper:
        return Cropper(self.network.crop_size, self.network.context, self.lessons, self.has_masks)

    @property
    def has_masks(self) -> bool:
        return self.network.mask_head is not None

    def crops(self, image: Tensor, boxes: Tensor) -> Tensor:
        return self.cropper.crops(image, boxes)

    def losses(self, batched_inputs: list[dict]) -> dict[str, Tensor]:
        """From the crops that our loader has cut, or else from the images."""
        counts = self._count(
            batched_inputs, [original_objects(item).gt_classes.cpu() for item in batched_inputs]
        )
        if CROPS not in batched_inputs[0]:
            batched_inputs = self.cropper(batched_inputs, counts)
        columns = zip(*(item[CROPS] for item in batched_inputs), strict=True)
        return zoom_losses(
            self.network, Samples(*map(torch.cat, columns)), self.lessons.label_noise
        )

    def _count(self, batched_inputs: list[dict], classes: list[Tensor]) -> Tensor:
        """Records a batch's objects, and returns the class counts on the CPU."""
        labels = torch.cat(classes)
        counts = self.class_counts.cpu() + labels.bincount(minlength=len(self.class_counts))
        self.class_counts.copy_(counts, non_blocking=True)
        buckets = torch.cat(list(map(_buckets, batched_inputs, map(len, classes))))
        marks = (labels * _BUCKETS + buckets).to(self.device, non_blocking=True)
        self.object_buckets.view(-1).index_fill_(0, marks, 1)
        return counts

    def forward(
        self, image: Tensor, boxes: Tensor, classes: Tensor, wanted: Tensor | None = None
    ) -> Instances:
        """Moves [R, 4] boxes in the image's pixels, or those of them that are `wanted`.

        Boxes under two pixels wide or high inside the image stay as they are, and so do classes
        that training never met, -1 among them. Others go as far as zoom recognises their object
        and knows their class, so that it does little harm to a detector that is better than it.

        Returns:
            `pred_boxes`, and `moved`, which says whether zoom looked at each. If it did not, the
            other fields are 0. `pred_ious` and `given_ious` are predicted for the box after and
            before, `class_probs` is the probability that it shows an object of its class, and
            `reliability` says from 0 to 1 how well training got to know that class. Any masks
            wait for :func:`with_masks_drawn`.
        """
        size = image.shape[1:]
        inside = clip(boxes, size)
        is_known = F.pad(self.class_counts, (1, 0))[classes + 1] > 0
        moved = (sides(inside) >= MIN_SIDE).all(1) & is_known
        if wanted is not None:
            moved = moved & wanted
        # One trip to the host, where the image is, tells it which boxes to crop.
        host = inside.where(moved[:, None], -1).cpu()
        rows = rows_where(host[:, 0] >= 0)
        on_host, rows = host[rows], rows.to(boxes.device, non_blocking=True)
        given, labels = inside[rows], classes[rows]
        parts = [self._look(image.cpu(), *chunk) for chunk in chunks(on_host, labels)]
        edges, given_ious, ious, class_probs, *maps = map(torch.cat, zip(*parts, strict=True))

        reliability = self.object_buckets.mean(1)[labels]
        share = class_probs**_RECOGNITION_POWER * reliability**_RELIABILITY_POWER
        steps = (edges - self.network.given) * sides(given)
        tight = clip(given + share[:, None] * steps, size)
        tight = tight.where(is_valid(tight)[:, None], given)

        def for_all_boxes(values: Tensor) -> Tensor:
            return torch.zeros_like(boxes[:, 0]).scatter(0, rows, values)

        def among_the_boxes(changed: Tensor) -> Tensor:
            return boxes.scatter(0, rows[:, None].expand(-1, 4), changed)

        result = Instances(
            size,
            pred_boxes=Boxes(among_the_boxes(tight)),
            moved=moved,
            pred_ious=for_all_boxes(given_ious + share * (ious - given_ious)),
            given_ious=for_all_boxes(given_ious),
            class_probs=for_all_boxes(class_probs),
            reliability=for_all_boxes(reliability),
        )
        if maps:
            # A box that was held back must not cut its mask short.
            bounds = among_the_boxes(enclosing(tight, given + steps))
            slots = (moved.long().cumsum(0) - 1).where(moved, -1)
            regions = widened(given, self.network.context)
            result.set(UNDRAWN, UndrawnMasks(image, MaskMaps(*maps), regions, slots, bounds))
        return result

    def _look(self, image: Tensor, boxes: Tensor, classes: Tensor) -> tuple[Tensor, ...]:
        """The edges, the IoU before and after, the probability of the class, and any masks."""
        crops = self.crops(image, boxes).to(classes.device, non_blocking=True)
        # ONNX Runtime's norms cannot take an empty batch.
        spare = 1 - min(crops.shape[0], 1)
        if torch.compiler.is_exporting() or spare:
            crops = torch.cat([crops, crops.new_zeros(spare, *map(int, crops.shape[1:]))])
        labels = torch.cat([classes, classes.new_zeros(spare)])
        outputs = self.network(crops, labels)
        own = outputs.class_logits.softmax(1).gather(1, labels[:, None])[:, 0]
        given_ious, ious = outputs.iou_logits.sigmoid().unbind(1)
        results = outputs.edges, given_ious, ious, own, *(outputs.masks or ())
        return tuple(values[: classes.shape[0]] for values in results)

    def tighten(self, image: Tensor, detections: Instances, score_thresh: float) -> Instances:
        """Detections in a resized copy of `image` -> moved, rescored and in the same frame."""
        boxes, classes = detections.pred_boxes.tensor, detections.pred_classes
        scale = extent(image.shape[1:], boxes) / extent(detections.image_size, boxes)
        zoomed = self(image, boxes * scale, classes, detections.scores >= self.min_score)
        result = Instances(detections.image_size, **detections.get_fields())
        earlier = result.pred_ious if result.has("pred_ious") else zoomed.pred_ious
        result.pred_boxes = Boxes(zoomed.pred_boxes.tensor / scale)
        result.pred_ious = zoomed.pred_ious.where(zoomed.moved, earlier)
        if zoomed.has(UNDRAWN):
            result.get_fields().pop("pred_masks", None)
            result.set(UNDRAWN, zoomed.get(UNDRAWN))
        keep, scores = self.rescoring(zoomed, detections.scores, classes)
        passing = rows_where(scores > score_thresh)
        result = result[keep[passing]]
        result.scores = scores[passing]
        return result


def _migrate(_: nn.Module, state: dict[str, Tensor], prefix: str, *__: Any) -> None:
    """Detectron2's own checkpointer loads a file without our reader."""
    rename_tensors(state, prefix)


def _buckets(inputs: dict, count: int) -> Tensor:
    """They follow from the image and each object's place in it, which no augmentation changes."""
    name = repr((inputs.get("file_name"), inputs.get("image_id")))
    rng = np.random.default_rng(zlib.crc32(name.encode()))
    return torch.from_numpy(rng.integers(_BUCKETS, size=count))


def chunks(boxes: Tensor, classes: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """As many at a time as suit the device of `classes`."""
    size = _CHUNK.get(classes.device.type, _CHUNK_ELSEWHERE)
    return zip(in_chunks(boxes, size), in_chunks(classes, size), strict=True)
