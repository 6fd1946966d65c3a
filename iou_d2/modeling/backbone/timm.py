"""A timm model that has feature maps, as a Detectron2 backbone."""

from collections.abc import Sequence
from typing import Any

import torch
from detectron2.layers import ShapeSpec
from detectron2.modeling import Backbone
from torch import Tensor, nn
from torch.nn import functional as F

from .timm_models import USUAL_MULTIPLE, create, feature_options, size_multiple
from .timm_weights import arguments_from, is_a_source, origin_of

IMAGENET_MEAN, IMAGENET_STD = (123.675, 116.28, 103.53), (58.395, 57.12, 57.375)
_STEMS = ("stem", "conv_stem", "conv1", "bn1", "patch_embed", "model.patch_embed")


class TimmBackbone(Backbone):
    """Converts the detector's input to the colour order and normalisation of the weights.

    Args:
        name: a timm model, such as "convnext_atto.d2_in1k", hf-hub:owner/name or local-dir:folder.
        out_features: "res2" to "res5" are the maps at strides 4 to 32, as in a ResNet.
            "last_feat" is the deepest map, which is all that a plain ViT has.
        pretrained: loads the weights. Our commands skip that if a checkpoint has them.
        init_checkpoint: a file with timm's names to load them from, in place of a download.
        licence, weights_mean, weights_std: the licence tag of those weights, and their
            normalisation of RGB from 0 to 1. The default is what timm says for `name`.
        freeze_at: as for Detectron2's ResNet, 1 freezes the stem and 2 also the stride-4 stage.
        frozen_norms: keeps batch norms' statistics, which a few images a step would spoil.
        pixel_mean, pixel_std, input_format: what the detector does to its images.
        options: further arguments of `timm.create_model`.

    Attributes:
        origin: the name and licence tag of the weights that were loaded, if any.
    """

    def __init__(
        self,
        *,
        name: str,
        out_features: Sequence[str] = ("res2", "res3", "res4", "res5"),
        pretrained: bool = True,
        init_checkpoint: str = "",
        licence: str | None = None,
        weights_mean: Sequence[float] | None = None,
        weights_std: Sequence[float] | None = None,
        freeze_at: int = 0,
        frozen_norms: bool = True,
        pixel_mean: Sequence[float] = IMAGENET_MEAN,
        pixel_std: Sequence[float] = IMAGENET_STD,
        input_format: str = "RGB",
        options: dict[str, Any] | None = None,
    ) -> None:
        super().__init__()
        self.out_features, self.frozen_norms = list(out_features), frozen_norms
        options = dict(options or {})
        if is_a_source(name):
            given = arguments_from(name)
            name, options = given["name"], given["options"] | options
            init_checkpoint = init_checkpoint or given["init_checkpoint"]
            licence = licence or given["licence"]
            weights_mean = weights_mean or given["weights_mean"]
            weights_std = weights_std or given["weights_std"]
        self.origin = origin_of(name, init_checkpoint, licence) if pretrained else None

        # Freezing finds a stage's weights from its map, which need not be an output.
        maps, last_frozen = set(out_features), f"res{freeze_at}"
        if "res2" <= last_frozen < max(out_features):
            maps.add(last_frozen)
        self.maps = sorted(maps)
        options = feature_options(name, self.maps, options)
        self.model = create(name, options, init_checkpoint, self.origin).eval()
        info = self.model.feature_info
        levels = zip(self.maps, info.channels(), info.reduction(), strict=True)
        shapes = {key: ShapeSpec(channels=width, stride=stride) for key, width, stride in levels}
        self.shapes = {key: shapes[key] for key in self.out_features}
        # Stages that feed a classifier's last norm can have outputs of any scale.
        self.norms = nn.ModuleList(nn.LayerNorm(shape.channels) for shape in self.shapes.values())
        self.channels_last = str(getattr(self.model, "output_fmt", "")).endswith("NHWC")

        self.flips = input_format != "RGB"
        given_mean, given_std = torch.tensor(list(pixel_mean)), torch.tensor(list(pixel_std))
        if self.flips:
            given_mean, given_std = given_mean.flip(0), given_std.flip(0)
        mean = 255 * torch.tensor(list(weights_mean or self.model.pretrained_cfg["mean"]))
        std = 255 * torch.tensor(list(weights_std or self.model.pretrained_cfg["std"]))
        self.register_buffer("gain", (given_std / std)[:, None, None], persistent=False)
        self.register_buffer("offset", ((given_mean - mean) / std)[:, None, None], persistent=False)
        with torch.random.fork_rng([]):
            self.multiple = size_multiple(name, self.model, self.channels_last)
            self._freeze(freeze_at)
        self.train()

    def _freeze(self, freeze_at: int) -> None:
        """Also freezes whatever no output depends on, which would never get a gradient."""
        side = max(self.multiple, 2 * USUAL_MULTIPLE)
        with torch.inference_mode(False), torch.enable_grad():
            maps = self.model(torch.zeros(1, 3, side, side))
        levels = zip(maps, self.model.feature_info.reduction(), strict=True)
        early = [found for found, stride in levels if stride <= 2**freeze_at]
        trained = _weights_behind(maps) - _weights_behind(early)
        for name, weight in self.model.named_parameters():
            in_frozen_stem = freeze_at > 0 and name.startswith(_STEMS)
            weight.requires_grad_(weight in trained and not in_frozen_stem)

    def train(self, mode: bool = True) -> "TimmBackbone":
        super().train(mode)
        if self.frozen_norms:
            for module in self.model.modules():
                if isinstance(module, nn.BatchNorm2d | nn.BatchNorm1d | nn.SyncBatchNorm):
                    module.eval()
        return self

    def output_shape(self) -> dict[str, ShapeSpec]:
        return self.shapes

    @property
    def size_divisibility(self) -> int:
        return max(shape.stride for shape in self.shapes.values())

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        images = (images.flip(1) if self.flips else images) * self.gain + self.offset
        height, width = images.shape[2:]
        pads = self.multiple > USUAL_MULTIPLE
        if pads:
            images = F.pad(images, (0, -width % self.multiple, 0, -height % self.multiple))
        outputs, maps = {}, dict(zip(self.maps, self.model(images), strict=True))
        for (name, shape), norm in zip(self.shapes.items(), self.norms, strict=True):
            cells = maps[name] if self.channels_last else maps[name].permute(0, 2, 3, 1)
            if pads:
                cells = cells[:, : height // shape.stride, : width // shape.stride]
            outputs[name] = norm(cells).permute(0, 3, 1, 2)
        return outputs


def _weights_behind(outputs: Sequence[Tensor]) -> set[Tensor]:
    """Read from the graph, which is quicker than a backward pass."""
    pending, seen = [output.grad_fn for output in outputs], set()
    while pending:
        if (step := pending.pop()) is not None and step not in seen:
            seen.add(step)
            pending += [earlier for earlier, _ in step.next_functions]
    return {step.variable for step in seen if hasattr(step, "variable")}
