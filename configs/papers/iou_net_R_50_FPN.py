"""IoU-Net (Jiang et al. 2018), trained jointly. The paper gives no number of jittered boxes."""

from iou_d2 import add_methods

from ..faster_rcnn_R_50_FPN_1x import data, dataloader, lr_multiplier, model, optimizer, train

add_methods(model, "iou_net")

dataloader.train.mapper.augmentations[0].update(short_edge_length=[800], max_size=1200)
dataloader.test.mapper.augmentations[0].max_size = 1200
optimizer.lr = 0.01
lr_multiplier.update(warmup_iters=10000, warmup_factor=0.4)
lr_multiplier.scheduler.update(values=[1.0, 0.1], milestones=[120000, 160000])
train.max_iter = 160000
