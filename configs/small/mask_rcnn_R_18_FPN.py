from ..common.optim import AdamW as optimizer
from ..common.optim import cosine as lr_multiplier
from ..common.small import shrink
from ..mask_rcnn_R_50_FPN_1x import data, dataloader, model, train

shrink(model, dataloader, train)

model.roi_heads.mask_pooler.canonical_box_size = 128
model.roi_heads.mask_head.conv_dims = [64] * 3
