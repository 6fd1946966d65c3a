from iou_d2 import add_methods

from .mask_rcnn_R_50_FPN_1x import data, dataloader, lr_multiplier, model, optimizer, train

add_methods(model, "cascade")
