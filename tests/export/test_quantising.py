import onnx_ir as ir
import pytest
import torch
from torch import nn

from iou_d2.export.capturing import capture
from iou_d2.export.layers import use_matrix_products
from iou_d2.export.quantising import hidden_weights, to_int8
from tests.support.models import tiny_model
from tests.support.runtimes import RUNTIMES, open_model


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


class Layers(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.linear = nn.Conv2d(16, 16, 3), nn.Linear(16, 16, bias=False)
        self.norm = nn.BatchNorm2d(16)

    def forward(self, image):
        return {"conv": self.norm(self.conv(image)) + 1, "linear": self.linear(image) + 1}


@pytest.mark.parametrize("runtime", RUNTIMES)
@torch.no_grad()
def test_the_largest_products_do_not_overflow_without_vnni(runtime):
    """Where a processor has no VNNI, 8-bit weights would lose half of these sums."""
    layers, image = Layers().eval(), torch.ones(1, 16, 16, 16)
    for weight in layers.parameters():
        weight.fill_(0.5)
    model = capture(layers, {"image": image}, {})
    to_int8(model, {"conv.weight", "linear.weight"}, [{"image": image.numpy()}])
    assert "BatchNormalization" not in {node.op_type for node in model.graph}
    got = open_model(ir.to_proto(model).SerializeToString(), runtime)(image=image.numpy())
    for name, wanted in layers(image).items():
        assert got[name] == pytest.approx(wanted.numpy(), rel=1e-3)
