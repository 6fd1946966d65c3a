"""Finds an object's four edges in a crop around its box."""

from typing import NamedTuple

import torch
from detectron2.modeling import Backbone
from torch import Tensor, nn
from torch.nn import functional as F

from .mask_head import MaskMaps, ZoomMaskHead

# How far from the given edge the network starts looking, in box sides.
_PRIOR_SPREAD = 0.15
# The heat's logits are doubled so that they soon outweigh that prior. A cell's offset is in tenths
# of a side, which is about the distance to the next cell.
_HEAT_GAIN, _OFFSET_UNIT = 2, 0.1


class ZoomOutputs(NamedTuple):
    """For R crops. Positions are in units of the given box, whose edges are (0, 0, 1, 1)."""

    edges: Tensor  # [R, 4]
    heat: Tensor  # [R, 4, cells]: each cell's share of the vote on each edge
    votes: Tensor  # [R, 4, cells]: where each cell puts each edge
    iou_logits: Tensor  # [R, 2]: for the given box and the moved one
    class_logits: Tensor  # [R, K + 1], the last for no object
    masks: MaskMaps | None


class ZoomNetwork(nn.Module):
    """A backbone, a top-down path to its finest level, and a soft-argmax for each edge.

    Args:
        backbone: takes pixel values from 0 to 255, and has levels at strides 4, 8, and so on.
        crop_size: the side of a crop, in pixels.
        context: a crop shows the box widened on each side by this fraction.
        masks: also predicts each object's mask.
    """

    def __init__(
        self,
        *,
        backbone: Backbone,
        num_classes: int,
        crop_size: int = 96,
        context: float = 0.3,
        width: int = 48,
        masks: bool = False,
    ) -> None:
        super().__init__()
        self.backbone, self.crop_size, self.context = backbone, crop_size, context
        levels = sorted(backbone.output_shape().items(), key=lambda level: level[1].stride)
        self.in_features, shapes = zip(*levels, strict=True)
        if crop_size < 1 or crop_size % shapes[-1].stride or context <= 0 or width % 16:
            raise ValueError(
                f"crop_size must be a multiple of {shapes[-1].stride}, width one of 16, and "
                "context positive"
            )
        fine, coarse = (crop_size // shapes[k].stride for k in (0, -1))
        self.laterals = nn.ModuleList(nn.Conv2d(shape.channels, width, 1) for shape in shapes)
        self.blocks = nn.ModuleList(
            nn.Sequential(
                nn.Conv2d(width, width, 3, padding=1), nn.GroupNorm(width // 16, width), nn.ReLU()
            )
            for _ in shapes
        )
        self.class_embedding = nn.Parameter(torch.zeros(num_classes, width))
        self.position_embedding = nn.Parameter(torch.zeros(1, width, fine, fine))
        self.edge_maps = nn.Conv2d(width, 8, 3, padding=1)
        nn.init.normal_(self.edge_maps.weight, std=0.01)
        nn.init.zeros_(self.edge_maps.bias)  # type: ignore[arg-type]
        self.iou_head = nn.Sequential(
            nn.Linear(width * coarse**2 + 8, 128), nn.ReLU(), nn.Linear(128, 2)
        )
        channels = shapes[-1].channels
        self.class_head = nn.Sequential(
            nn.LayerNorm(channels), nn.Linear(channels, num_classes + 1)
        )
        self.mask_head = ZoomMaskHead(width, shapes[0].stride) if masks else None

        across = ((torch.arange(fine) + 0.5) / fine * (1 + 2 * context) - context).expand(
            fine, fine
        )
        cells = torch.stack([across, across.T] * 2).flatten(1)
        given = torch.tensor([0.0, 0, 1, 1])
        self.cells: Tensor
        self.given: Tensor
        self.prior: Tensor
        self.register_buffer("cells", cells, persistent=False)
        self.register_buffer("given", given, persistent=False)
        prior = -((cells - given[:, None]) ** 2) / (2 * _PRIOR_SPREAD**2)
        self.register_buffer("prior", prior, persistent=False)

    def forward(self, crops: Tensor, classes: Tensor) -> ZoomOutputs:
        """[R, 3, crop_size, crop_size] and [R]"""
        features = self.backbone(crops.contiguous(memory_format=torch.channels_last))
        maps = [features[name] for name in self.in_features]
        inputs = [lateral(level) for lateral, level in zip(self.laterals, maps, strict=True)]
        inputs[0] = inputs[0] + self.position_embedding.to(inputs[0].dtype)
        inputs[-1] = inputs[-1] + self.class_embedding[classes][:, :, None, None].to(
            inputs[0].dtype
        )
        x = top = self.blocks[-1](inputs[-1])
        for k in reversed(range(len(inputs) - 1)):
            x = self.blocks[k](inputs[k] + F.interpolate(x, scale_factor=2.0))
        outputs = self.edge_maps(x).float().flatten(2)
        masks = self.mask_head(x, crops) if self.mask_head else None

        with torch.autocast(crops.device.type, enabled=False):
            heat = (_HEAT_GAIN * outputs[:, :4] + self.prior).softmax(2)
            votes = self.cells + _OFFSET_UNIT * outputs[:, 4:]
            edges = (heat * votes).sum(2)
            spread = (heat * (votes - edges[:, :, None]).abs()).sum(2)
            doubts = torch.cat([spread, (edges - self.given).abs()], 1).detach() / _OFFSET_UNIT
            iou_logits = self.iou_head(torch.cat([top.float().flatten(1), doubts], 1))
            # The outermost cells see only the margin.
            class_logits = self.class_head(maps[-1][:, :, 1:-1, 1:-1].float().mean((2, 3)))
        return ZoomOutputs(edges, heat, votes, iou_logits, class_logits, masks)
