from ..common.optim import AdamW as optimizer
from ..common.optim import cosine as lr_multiplier
from ..common.small import shrink
from ..faster_rcnn_R_50_FPN_1x import data, dataloader, model, train

shrink(model, dataloader, train)
