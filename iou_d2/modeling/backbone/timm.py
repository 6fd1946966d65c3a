"""Any timm model that has feature maps, as a Detectron2 backbone."""

from collections.abc import Sequence
from typing import Any

import torch
from detectron2.layers import ShapeSpec
from detectron2.modeling import Backbone
from torch import Tensor, nn

IMAGENET_MEAN, IMAGENET_STD = (123.675, 116.28, 103.53), (58.395, 57.12, 57.375)


class TimmBackbone(Backbone):
    """Converts the detector's input to the colour order and normalisation of the weights.

    Args:
        name: a timm model, such as "convnext_atto.d2_in1k".
        out_features: "res2" to "res5" are the maps at strides 4 to 32, as in a ResNet.
            "last_feat" is the deepest map, which is all that a plain ViT has.
        pretrained: downloads the weights. Our commands skip that if a checkpoint has them.
        freeze_at: as for Detectron2's ResNet, 1 freezes the stem and 2 also the stride-4 stage.
        frozen_norms: keeps batch norms' statistics, which a few images a step would spoil.
        pixel_mean, pixel_std, input_format: what the detector does to its images.
        options: further arguments of `timm.create_model`.
    """

    def __init__(
        self,
        *,
        name: str,
        out_features: Sequence[str] = ("res2", "res3", "res4", "res5"),
        pretrained: bool = True,
        freeze_at: int = 0,
        frozen_norms: bool = True,
        pixel_mean: Sequence[float] = IMAGENET_MEAN,
        pixel_std: Sequence[float] = IMAGENET_STD,
        input_format: str = "RGB",
        options: dict[str, Any] | None = None,
    ) -> None:
        super().__init__()
        self.out_features, self.frozen_norms = list(out_features), frozen_norms
        # Freezing finds a stage's weights from its map, which need not be an output.
        last_frozen = f"res{freeze_at}"
        is_hidden = last_frozen not in out_features and "res2" <= last_frozen < max(out_features)
        self.maps = sorted(self.out_features + [last_frozen] * is_hidden)
        self.model = _create(name, self.maps, pretrained, dict(options or {}))
        info = self.model.feature_info
        shapes = zip(self.maps, info.channels(), info.reduction(), strict=True)
        known = {x: ShapeSpec(channels=channels, stride=stride) for x, channels, stride in shapes}
        self.shapes = {x: known[x] for x in self.out_features}
        # Stages that feed a classifier's last norm can have outputs of any scale.
        self.norms = nn.ModuleList(nn.LayerNorm(x.channels) for x in self.shapes.values())
        self.channels_last = str(getattr(self.model, "output_fmt", "")).endswith("NHWC")

        self.flips = input_format != "RGB"
        given_mean, given_std = (
            torch.tensor(list(x)[:: -1 if self.flips else 1]) for x in (pixel_mean, pixel_std)
        )
        mean, std = (255 * torch.tensor(self.model.pretrained_cfg[x]) for x in ("mean", "std"))
        self.register_buffer("gain", (given_std / std)[:, None, None], persistent=False)
        self.register_buffer("offset", ((given_mean - mean) / std)[:, None, None], persistent=False)
        self._freeze(freeze_at)

    def _freeze(self, freeze_at: int) -> None:
        """Also freezes whatever no output depends on, which would never get a gradient."""
        with torch.random.fork_rng([]), torch.inference_mode(False), torch.enable_grad():
            self.model.eval()
            maps = self.model(torch.zeros(1, 3, 64, 64))
            weights = list(self.model.parameters())

            def reached(outputs: list[Tensor]) -> list[bool]:
                sums = [x.sum() for x in outputs]
                grads = torch.autograd.grad(sums, weights, retain_graph=True, allow_unused=True)
                return [x is not None for x in grads]

            strides = self.model.feature_info.reduction()
            early = [x for x, stride in zip(maps, strides, strict=True) if stride <= 2**freeze_at]
            trained = reached(maps)
            frozen = reached(early) if early else [False] * len(weights)
        for (name, weight), used, is_early in zip(
            self.model.named_parameters(), trained, frozen, strict=True
        ):
            in_stem = name.startswith(("stem", "conv_stem", "conv1", "bn1", "model.patch_embed"))
            weight.requires_grad_(used and not is_early and not (freeze_at and in_stem))
        self.train()

    def train(self, mode: bool = True) -> "TimmBackbone":
        super().train(mode)
        for module in self.model.modules() if self.frozen_norms else []:
            if isinstance(module, nn.modules.batchnorm._BatchNorm):
                module.eval()
        return self

    def output_shape(self) -> dict[str, ShapeSpec]:
        return self.shapes

    @property
    def size_divisibility(self) -> int:
        return max(shape.stride for shape in self.shapes.values())

    def forward(self, x: Tensor) -> dict[str, Tensor]:
        x = (x.flip(1) if self.flips else x) * self.gain + self.offset
        outputs, maps = {}, dict(zip(self.maps, self.model(x), strict=True))
        for name, norm in zip(self.out_features, self.norms, strict=True):
            y = norm(maps[name] if self.channels_last else maps[name].permute(0, 2, 3, 1))
            outputs[name] = y.permute(0, 3, 1, 2)
        return outputs


def _create(name: str, features: list[str], pretrained: bool, options: dict[str, Any]) -> Any:
    import timm  # which takes a second

    if not timm.is_model(name) and ":" not in name:
        raise ValueError(f"timm has no model {name!r}. timm.list_pretrained() gives the names.")
    if features == ["last_feat"]:
        options = {"out_indices": [-1], "dynamic_img_size": True} | options
    else:
        with torch.device("meta"):
            info: Any = timm.create_model(name, features_only=True, **options).feature_info
        levels = {f"res{x['reduction'].bit_length() - 1}": k for k, x in enumerate(info.info)}
        if missing := [x for x in features if x not in levels]:
            raise ValueError(f"{name} has no map {missing[0]}, only {', '.join(levels)}")
        options = {"out_indices": [levels[x] for x in features]} | options
    try:
        return timm.create_model(name, pretrained=pretrained, features_only=True, **options)
    except OSError as error:
        raise ValueError(
            f"cannot download the weights of {name} ({type(error).__name__}). "
            "Its `pretrained=False` and `freeze_at=0` start from random ones."
        ) from error
