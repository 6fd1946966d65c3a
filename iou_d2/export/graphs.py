"""What is traced: the run's own model, between an image's bytes and boxes in its pixels."""

from typing import Any

import torch
from detectron2.data import transforms as T
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional as F

from ..data import ImageMapper
from ..errors import UserError
from ..modeling import Zoom
from ..modeling.boxes import clip, extent, is_valid, rows_where
from ..modeling.subclasses import overridden


class _Resize(torch.autograd.Function):
    """Pillow's bilinear resize of [1, 3, H, W] bytes, which ONNX calls antialiased."""

    @staticmethod
    def forward(_: Any, image: Tensor, shape: Tensor) -> Tensor:
        return F.interpolate(image, shape[2:].tolist(), mode="bilinear", antialias=True)

    @staticmethod
    def symbolic(graph: Any, image: Any, shape: Any) -> Any:
        unused = graph.op("prim::Constant")
        unused.setType(torch._C.OptionalType.ofTensor())
        settings = {"mode_s": "linear", "antialias_i": 1, "exclude_outside_i": 1}
        return graph.op("Resize", image, unused, unused, shape, **settings)


def _planes(image: Tensor, input_format: str) -> Tensor:
    planes = image.permute(2, 0, 1)
    return planes if input_format == "RGB" else planes[[2, 1, 0]]


class DetectorGraph(nn.Module):
    inputs = ("image",)

    def __init__(self, model: Any, mapper: Any, score_thresh: float | None) -> None:
        super().__init__()
        steps = getattr(getattr(mapper, "augmentations", None), "augs", [None])
        if overridden(type(mapper), ImageMapper, "__call__", "prepare") or not (
            len(steps) == 1
            and type(steps[0]) is T.ResizeShortestEdge
            and steps[0].interp == Image.Resampling.BILINEAR
        ):
            raise UserError(
                "export needs a test mapper whose one step is a bilinear ResizeShortestEdge"
            )
        heads = getattr(model, "roi_heads", None)
        if getattr(heads, "keypoint_on", False):
            raise UserError(
                "a keypoint head cannot be exported: set model.roi_heads.keypoint_in_features=None"
            )
        self.model, self.resize, self.score_thresh = model, steps[0], score_thresh
        self.input_format = mapper.image_format
        has_ious = any(name.endswith(("iou_branch", "zoom")) for name, _ in model.named_modules())
        has_masks = getattr(heads, "mask_on", False)
        self.outputs = ("boxes", "scores", "classes", *["ious"] * has_ious, *["masks"] * has_masks)

    def forward(self, image: Tensor) -> tuple[Tensor, ...]:
        original, size = _planes(image, self.input_format), image.shape[:2]
        inputs = {"image": self._resized(original).float(), "original_image": original}
        found = self.model.inference([inputs], do_postprocess=False)[0]
        boxes = found.pred_boxes.tensor
        boxes = clip(boxes * (extent(size, boxes) / extent(found.image_size, boxes)), size)
        rows = rows_where(is_valid(boxes) & (found.scores >= (self.score_thresh or 0)))
        found, boxes = found[rows], boxes[rows]
        outputs = [boxes, found.scores, found.pred_classes]
        if "ious" in self.outputs:
            outputs.append(found.pred_ious)
        if "masks" in self.outputs:
            outputs.append(_pasted(found.pred_masks[:, 0], boxes, size))
        return tuple(outputs)

    def _resized(self, planes: Tensor) -> Tensor:
        """`ResizeShortestEdge`, whose own arithmetic would become a constant."""
        size = torch.stack([torch.as_tensor(x) for x in planes.shape[1:]]).double()
        if short := self.resize.short_edge_length[0]:
            size = size * (short / size.min())
            size = size * (self.resize.max_size / size.max()).clamp(max=1)
        shape = torch.cat([torch.tensor([1, 3]), (size + 0.5).long().clamp(min=1)])
        return _Resize.apply(planes[None], shape)[0]


def _pasted(masks: Tensor, boxes: Tensor, size: tuple[int, ...]) -> Tensor:
    """[R, M, M] probabilities in the boxes -> [R, H, W] bool, by bilinear weights for each axis."""
    side, weights = int(masks.shape[1]), []
    for low, high, length in (
        (boxes[:, 1], boxes[:, 3], size[0]),
        (boxes[:, 0], boxes[:, 2], size[1]),
    ):
        places = (torch.arange(length).float() + 0.5 - low[:, None]) * (side / (high - low))[
            :, None
        ]
        weights.append((1 - (places[:, :, None] - (torch.arange(side) + 0.5)).abs()).relu())
    return weights[0] @ masks @ weights[1].transpose(1, 2) >= 0.5


class RefinerGraph(nn.Module):
    inputs = ("image", "given_boxes", "classes")
    outputs = ("boxes", "ious", "given_ious")

    def __init__(self, zoom: Zoom, input_format: str) -> None:
        super().__init__()
        self.zoom, self.input_format = zoom, input_format

    def forward(self, image: Tensor, boxes: Tensor, classes: Tensor) -> tuple[Tensor, ...]:
        return tuple(self.zoom(_planes(image, self.input_format), boxes, classes)[:3])
