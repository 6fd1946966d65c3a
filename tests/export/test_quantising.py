from torch import nn

from iou_d2.export.layers import use_matrix_products
from iou_d2.export.quantising import hidden_weights
from tests.support.models import tiny_model


def float_layers(model):
    layers = {name: x for name, x in model.named_modules() if isinstance(x, nn.Conv2d | nn.Linear)}
    hidden = hidden_weights(model)
    return {name: layer for name, layer in layers.items() if f"{name}.weight" not in hidden}


def test_only_what_gives_coordinates_or_scores_stays_in_float32():
    names = {name.rpartition(".")[2] for name in float_layers(tiny_model("mask_rcnn"))}
    assert names == {"objectness_logits", "anchor_deltas", "cls_score", "bbox_pred", "predictor"}
    assert set(float_layers(tiny_model("retinanet"))) == {"head.cls_score", "head.bbox_pred"}


def test_a_convnext_has_only_its_matrix_products_rounded():
    backbone = tiny_model(methods="zoom").zoom.network.backbone
    use_matrix_products(backbone)
    assert hidden_weights(backbone)
    assert all(layer.kernel_size != (1, 1) for layer in float_layers(backbone).values())
    assert all(backbone.get_parameter(name).dim() == 2 for name in hidden_weights(backbone))
