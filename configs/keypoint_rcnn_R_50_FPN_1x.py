from detectron2.config import LazyCall as L
from detectron2.layers import ShapeSpec
from detectron2.modeling.roi_heads import KRCNNConvDeconvUpsampleHead

from .faster_rcnn_R_50_FPN_1x import data, dataloader, lr_multiplier, model, optimizer, train

model.roi_heads.update(
    num_classes=1,
    keypoint_in_features=model.roi_heads.box_in_features,
    keypoint_pooler={**model.roi_heads.box_pooler, "output_size": 14},
    keypoint_head=L(KRCNNConvDeconvUpsampleHead)(
        input_shape=L(ShapeSpec)(channels="${....backbone.out_channels}", height=14, width=14),
        num_keypoints=17,
        conv_dims=[512] * 8,
        loss_normalizer="visible",
    ),
)
model.roi_heads.box_predictor.smooth_l1_beta = 0.5
model.proposal_generator.post_nms_topk = [1500, 1000]

dataloader.train.dataset.update(names="keypoints_coco_2017_train", min_keypoints=1)
dataloader.train.mapper.use_keypoint = True
dataloader.test.dataset.names = "keypoints_coco_2017_val"
