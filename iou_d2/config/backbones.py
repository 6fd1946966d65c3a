"""Swaps a config's backbone for a timm model, chosen by name."""

from detectron2.config import LazyCall as L
from detectron2.modeling import FPN
from detectron2.modeling.backbone.fpn import LastLevelMaxPool, LastLevelP6P7
from omegaconf import DictConfig

from ..errors import UserError
from ..lazy import output_shapes, target_of
from ..modeling import BalancedFPN, TimmBackbone


def use_backbone(model: DictConfig, name: str) -> None:
    """An FPN over `name`, with the levels and the width that the model's heads have now."""
    if "backbone" not in model:
        _rename(model.zoom.network.backbone, name)
        return
    if target_of(model.backbone.get("bottom_up")) is TimmBackbone:
        _rename(model.backbone.bottom_up, name)
        return
    shapes = output_shapes(model)
    if not {"p4", "p5"} <= shapes.keys():
        raise UserError(f"a backbone by name needs a pyramid up to p5, not {', '.join(shapes)}")
    top_blocks = {
        "p6": L(LastLevelMaxPool)(),
        "p7": L(LastLevelP6P7)(
            in_channels="${..out_channels}", out_channels="${.in_channels}", in_feature="p5"
        ),
    }
    balance = model.backbone.get("balance")
    model.backbone = L(BalancedFPN if balance else FPN)(
        bottom_up=L(TimmBackbone)(
            name=name,
            out_features=[f"res{k}" for k in range(2, 6) if f"p{k}" in shapes],
            pretrained=True,
            freeze_at=2,
            **{key: f"${{...{key}}}" for key in ("pixel_mean", "pixel_std", "input_format")},
        ),
        in_features="${.bottom_up.out_features}",
        out_channels=shapes["p5"].channels,
        top_block=top_blocks.get(list(shapes)[-1]),
        **({"balance": balance} if balance else {}),
    )


def _rename(backbone: DictConfig, name: str) -> None:
    if backbone.name != name:
        for key in ("init_checkpoint", "options", "licence", "weights_mean", "weights_std"):
            backbone.pop(key, None)  # they were for the model before
    backbone.name = name
