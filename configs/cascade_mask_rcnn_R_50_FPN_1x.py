from iou_d2.config import apply_methods

from .mask_rcnn_R_50_FPN_1x import data, dataloader, lr_multiplier, model, optimizer, train

apply_methods(model, "cascade")
