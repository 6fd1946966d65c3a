"""YACS configs with a user's own small parts."""

from pathlib import Path

import detectron2
from detectron2 import modeling as d2
from detectron2.config import get_cfg
from detectron2.layers import ShapeSpec
from torch import nn

ZOO = Path(detectron2.__file__).parent / "model_zoo" / "configs"
FASTER = ZOO / "COCO-Detection/faster_rcnn_R_50_FPN_1x.yaml"


@d2.BACKBONE_REGISTRY.register()
class Ladder(d2.Backbone):
    """Neither a ResNet nor an FPN, and with names of its own."""

    def __init__(self, cfg=None, input_shape=None):
        super().__init__()
        self.steps = nn.ModuleList(
            nn.Conv2d(16 if k else 3, 16, 3, 2 if k else 4, 1) for k in range(3)
        )

    def forward(self, x):
        return {f"rung{k}": (x := step(x).tanh()) for k, step in enumerate(self.steps)}

    def output_shape(self):
        return {f"rung{k}": ShapeSpec(channels=16, stride=4 << k) for k in range(3)}


@d2.ROI_BOX_HEAD_REGISTRY.register()
class MeanHead(nn.Linear):
    output_shape = ShapeSpec(channels=8)

    def __init__(self, cfg, input_shape):
        super().__init__(input_shape.channels, 8)

    def forward(self, x):
        return super().forward(x.mean((2, 3)))


def tutorial_config(options, folder):
    cfg = get_cfg()
    cfg.merge_from_file(str(FASTER))
    cfg.merge_from_list([x for pair in options.items() for x in pair] + ["OUTPUT_DIR", str(folder)])
    return cfg
