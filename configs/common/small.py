"""Shrinks an R50 config to one that learns a few hundred images in minutes on a CPU."""

from iou_d2.checkpoint import hub

hub.register()


def shrink(model, dataloader, train):
    model.backbone.out_channels = 64
    model.backbone.bottom_up.stages.depth = 18
    del model.backbone.bottom_up.stages.stride_in_1x1
    model.update(
        pixel_mean=[123.675, 116.28, 103.53], pixel_std=[58.395, 57.12, 57.375], input_format="RGB"
    )
    if "roi_heads" in model:
        _shrink_rcnn(model.proposal_generator, model.roi_heads)

    dataloader.train.mapper.augmentations[0].update(short_edge_length=[320], max_size=448)
    dataloader.test.mapper.augmentations[0].update(short_edge_length=320, max_size=448)
    dataloader.train.update(total_batch_size=4, num_workers=0)
    dataloader.train.dataset.names = dataloader.test.dataset.names = ""

    train.update(init_checkpoint="hf://timm/resnet18.tv_in1k", max_iter=1500, eval_period=0)
    train.amp.enabled = None  # auto; Detectron2's own script trains in float32
    train.checkpointer.update(period=500, max_to_keep=1)


def _shrink_rcnn(rpn, heads):
    rpn.anchor_generator.sizes = [[16], [32], [64], [128], [256]]
    rpn.update(batch_size_per_image=128, pre_nms_topk=[600, 500], post_nms_topk=[300, 300])
    heads.batch_size_per_image = 128
    heads.box_pooler.canonical_box_size = 128
    heads.box_head.fc_dims = [512, 512]
    heads.box_predictor.input_shape.channels = 512
