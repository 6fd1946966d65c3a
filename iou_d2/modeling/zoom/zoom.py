"""Zoom: PrRoIPool crops each box from the full-size image, and a network moves its edges."""

from collections.abc import Iterator

import torch
from detectron2.structures import Boxes, Instances
from torch import Tensor, nn
from torch.nn import functional as F

from ...ops import prroi_pool
from ..boxes import at_most, clip, extent, in_chunks, iou, is_valid, rows_where, sides, widened
from .lessons import MIN_SIDE, ZoomLessons, augmented
from .network import ZoomNetwork
from .rescoring import Moved, Rescoring

# Crops in one pass. A CPU is fastest while their activations fit its cache.
_CHUNK = {"cpu": 32, "cuda": 512}
# A box trains the edges if it overlaps its object this much, and has its class from 0.5 on.
_LEAST_IOU = 0.35
# Each training object marks one of its class's buckets, always the same. The share that is marked
# is 1 - exp(-objects / buckets), however often training repeats them.
_BUCKETS = 64


class Zoom(nn.Module):
    """Needs no detector, in training or at test. Images are [3, H, W], and stay on the CPU.

    Args:
        min_score: detections that score less are not looked at, which saves their time.
    """

    def __init__(
        self,
        *,
        network: ZoomNetwork,
        lessons: ZoomLessons,
        rescoring: Rescoring,
        min_score: float = 0.1,
    ) -> None:
        super().__init__()
        self.network, self.lessons, self.min_score = network, lessons, min_score
        self.rescoring = rescoring
        self.seen: Tensor  # how many objects of each class training has met
        self.met: Tensor  # [classes, buckets]
        self.register_buffer("seen", torch.zeros(len(network.class_embedding)))
        self.register_buffer("met", torch.zeros(len(self.seen), _BUCKETS))

    def crops(self, image: Tensor, boxes: Tensor) -> Tensor:
        regions = widened(boxes, self.network.context)
        return prroi_pool(image[None], [regions], self.network.crop_size)

    def losses(self, images: list[Tensor], targets: list[Instances]) -> dict[str, Tensor]:
        """`targets` are in the images' own pixels."""
        boxes, classes = (
            [x.gt_boxes.tensor.cpu() for x in targets],
            [x.gt_classes.cpu() for x in targets],
        )
        seen = self.seen.cpu() + torch.cat(classes).bincount(minlength=len(self.seen))
        self.seen.copy_(seen, non_blocking=True)
        buckets = (16 * torch.cat(boxes)).long().mul(torch.tensor([1, 37, 101, 229])).sum(1) % 8191
        marks = torch.cat(classes) * _BUCKETS + buckets % _BUCKETS
        self.met.view(-1).index_fill_(0, marks.to(self.met.device, non_blocking=True), 1)
        lessons = self.lessons([x.image_size for x in targets], boxes, classes, seen)
        crops = torch.cat(
            [self.crops(x.cpu(), y.boxes) for x, y in zip(images, lessons, strict=True)]
        )
        given, objects, labels = map(torch.cat, zip(*lessons, strict=True))
        crops, wanted = augmented(crops, (objects - given[:, :2].repeat(1, 2)) / sides(given))
        # A blank crop without weight lets a batch without objects reach every parameter.
        counted = torch.ones(len(crops)) if len(crops) else torch.zeros(1)
        if not len(crops):
            crops, wanted, labels = (x.new_zeros(1, *x.shape[1:]) for x in (crops, wanted, labels))
        crops, wanted, labels, counted = (
            x.to(self.seen.device, non_blocking=True) for x in (crops, wanted, labels, counted)
        )

        reading = self.network(crops, labels)
        ious = torch.stack([iou(x, wanted) for x in (self.network.given, reading.edges)], 1)
        near = ious[:, 0] > _LEAST_IOU
        scatter = (reading.heat * (reading.votes - wanted[:, :, None]).abs()).sum(2)
        errors = (10 * (reading.edges - wanted).abs() + 3 * scatter).mean(1)
        labels = labels.where(near & (ious.amax(1) > 0.5), len(self.seen))
        doubt = F.binary_cross_entropy_with_logits(reading.iou_logits, ious, reduction="none")
        confusion = F.cross_entropy(reading.class_logits, labels, reduction="none")
        return {
            "loss_zoom_edges": (errors * near).sum() / near.sum().clamp(min=1),
            "loss_zoom_iou": 3 * (doubt.mean(1) * counted).mean(),
            "loss_zoom_cls": 0.3 * (confusion * counted).mean(),
        }

    def forward(
        self, image: Tensor, boxes: Tensor, classes: Tensor, wanted: Tensor | None = None
    ) -> Moved:
        """Moves [R, 4] boxes in the image's pixels, or those of them that are `wanted`.

        Boxes under two pixels wide or high inside the image stay as they are, and so do classes
        that training never met, -1 among them. Others go as far as zoom recognises their object
        and knows their class, so that it does little harm to a detector that is better than it.
        """
        size = image.shape[1:]
        inside = clip(boxes, size)
        looked_at = (sides(inside) >= MIN_SIDE).all(1) & (F.pad(self.seen, (1, 0))[classes + 1] > 0)
        looked_at = looked_at if wanted is None else looked_at & wanted
        # One trip to the host, where the image is, tells it which boxes to crop.
        host = torch.cat([inside, looked_at[:, None].to(inside.dtype)], 1).cpu()
        rows = rows_where(host[:, 4] > 0)
        given, rows = host[rows, :4], rows.to(boxes.device, non_blocking=True)
        labels = classes[rows]
        reading = torch.cat([self._read(image.cpu(), *x) for x in chunks(given, labels)])
        edges, given_ious, ious, probs = reading.split([4, 1, 1, 1], 1)

        given, trust = inside[rows], self.met.mean(1, keepdim=True)[labels]
        share = probs**0.35 * trust**0.25
        moved = clip(given + share * (edges - self.network.given) * sides(given), size)
        moved = moved.where(is_valid(moved)[:, None], given)
        columns = [moved, given_ious + share * (ious - given_ious), given_ious, probs, trust]
        table = F.pad(boxes, (0, 4)).scatter(0, rows[:, None].expand(-1, 8), torch.cat(columns, 1))
        return Moved(table[:, :4], table[:, 4], table[:, 5], table[:, 6], table[:, 7], looked_at)

    def _read(self, image: Tensor, boxes: Tensor, classes: Tensor) -> Tensor:
        """[R, 7]: the edges, both IoUs and the probability of the class."""
        crops = self.crops(image, boxes).to(classes.device, non_blocking=True)
        # ONNX Runtime's norms cannot take an empty batch.
        spare = 1 - at_most(crops.shape[0], 1)
        if torch.jit.is_tracing() or spare:
            crops = torch.cat([crops, crops.new_zeros(spare, *map(int, crops.shape[1:]))])
        labels = torch.cat([classes, classes.new_zeros(spare)])
        reading = self.network(crops, labels)
        own = reading.class_logits.softmax(1).gather(1, labels[:, None])
        return torch.cat([reading.edges, reading.iou_logits.sigmoid(), own], 1)[: classes.shape[0]]

    def tighten(self, image: Tensor, detections: Instances, score_thresh: float) -> Instances:
        """Detections in a resized copy of `image` -> moved, rescored and in the same frame."""
        boxes, classes = detections.pred_boxes.tensor, detections.pred_classes
        scale = extent(image.shape[1:], boxes) / extent(detections.image_size, boxes)
        zoomed = self(image, boxes * scale, classes, detections.scores >= self.min_score)
        result = Instances(detections.image_size, **detections.get_fields())
        earlier = result.pred_ious if result.has("pred_ious") else zoomed.ious
        result.pred_boxes = Boxes(zoomed.boxes / scale)
        result.pred_ious = zoomed.ious.where(zoomed.looked_at, earlier)
        keep, scores = self.rescoring(zoomed, detections.scores, classes)
        passing = rows_where(scores > score_thresh)
        result = result[keep[passing]]
        result.scores = scores[passing]
        return result


def chunks(boxes: Tensor, classes: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """As many at a time as suit the device of `classes`."""
    size = _CHUNK.get(classes.device.type, 128)
    return zip(in_chunks(boxes, size), in_chunks(classes, size), strict=True)


def originals(batched_inputs: list[dict]) -> list[Tensor]:
    """The full-size images that our mapper adds, or else those that the detector sees."""
    return [x.get("original_image", x["image"]) for x in batched_inputs]


def zoom_losses(zoom: Zoom, batched_inputs: list[dict]) -> dict[str, Tensor]:
    targets = [x.get("original_instances", x["instances"]) for x in batched_inputs]
    return zoom.losses(originals(batched_inputs), targets)
