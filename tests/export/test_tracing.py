import pytest
import torch
from torch import nn
from torch.testing import assert_close

from tests.support.models import make_batch, tiny_model


@pytest.mark.parametrize(
    ("kind", "methods"), [("mask_rcnn", ""), ("faster_rcnn", "cascade"), ("retinanet", "")]
)
def test_a_model_traces(tmp_path, kind, methods):
    class Boxes(nn.Module):
        def __init__(self):
            super().__init__()
            self.model = tiny_model(kind, methods).eval()

        def forward(self, image):
            found = self.model.inference([{"image": image}], do_postprocess=False)[0]
            return found.pred_boxes.tensor, found.scores

    model, (first, second) = Boxes(), (x["image"].float() for x in make_batch())
    with torch.no_grad():
        torch.jit.trace(model, first).save(str(tmp_path / "a.pt"))
        traced = torch.jit.load(tmp_path / "a.pt")
        assert_close(traced(second), model(second), rtol=1e-4, atol=1e-3)
    assert "iou_d2::" not in str(traced.inlined_graph)
