from ..common.optim import AdamW as optimizer
from ..common.optim import cosine as lr_multiplier
from ..common.small import shrink
from ..retinanet_R_50_FPN_1x import data, dataloader, model, train

shrink(model, dataloader, train)

model.backbone.top_block.in_channels = 512
model.head.conv_dims = [64] * 3
model.anchor_generator.sizes = [[side / 2 for side in x] for x in model.anchor_generator.sizes]
