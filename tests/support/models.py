"""Tiny models and batches."""

import functools
from copy import deepcopy

import torch
from detectron2.config import LazyCall as L
from detectron2.modeling.backbone.resnet import BasicBlock
from detectron2.structures import Boxes, Instances, Keypoints, PolygonMasks
from detectron2.utils.events import EventStorage
from omegaconf import OmegaConf

from iou_d2.checkpoint.files import Weights, write_weights
from iou_d2.config import add_methods, build, load_config, save_config
from iou_d2.config.shorthands import expand_backbone
from iou_d2.lazy import slots_of, without_downloads

SIZES = [(96, 128), (80, 100)]
CLASSES = 3


def make_batch(objects=(4, 2), classes=CLASSES):
    batch = []
    for count, (height, width) in zip(objects, SIZES, strict=True):
        corner = torch.rand(count, 2) * torch.tensor([width, height]) * 0.5
        boxes = torch.cat([corner, corner + 14 + 25 * torch.rand(count, 2)], 1)
        target = Instances((height, width), gt_boxes=Boxes(boxes))
        target.gt_classes = torch.randint(classes, (count,))
        if count:  # as in Detectron2, an image without objects lacks these fields
            target.gt_masks = PolygonMasks([[box[[0, 1, 2, 1, 2, 3]].numpy()] for box in boxes])
            points = corner[:, None] + 14 * torch.rand(count, 17, 2)
            target.gt_keypoints = Keypoints(torch.cat([points, torch.full((count, 17, 1), 2)], 2))
        image = torch.randint(256, (3, height, width), dtype=torch.uint8)
        batch.append(
            {"image": image, "instances": target, "height": 2 * height, "width": 2 * width}
        )
    return batch


@functools.cache
def _tiny_config(kind):
    cfg = load_config(f"small/{kind}_R_18_FPN.py")
    cfg.train.device = "cpu"
    slots_of(cfg.model).num_classes = CLASSES
    cfg.model.backbone.out_channels = 16
    cfg.model.backbone.bottom_up.stem.out_channels = 8
    cfg.model.backbone.bottom_up.freeze_at = 0
    cfg.model.backbone.bottom_up.stem.norm = "BN"
    cfg.model.backbone.bottom_up.stages = [
        [L(BasicBlock)(in_channels=8 * k, out_channels=8 * k + 8, stride=min(k, 2), norm="BN")]
        for k in (1, 2, 3, 4)
    ]
    if kind == "retinanet":
        cfg.model.backbone.top_block.in_channels = 40
        cfg.model.head.conv_dims = [16]
        cfg.model.update(
            test_score_thresh=0.001, test_topk_candidates=20, max_detections_per_image=10
        )
        return cfg
    cfg.model.proposal_generator.post_nms_topk = [60, 20]
    heads = cfg.model.roi_heads
    heads.batch_size_per_image = 24
    heads.box_head.fc_dims = [32]
    heads.box_predictor.input_shape.channels = 32
    heads.box_predictor.test_topk_per_image = 10
    if kind == "mask_rcnn":
        heads.mask_head.conv_dims = [8]
    return cfg


def tiny_stages(norm):
    """The run in tests/saved/ calls this."""
    return [[BasicBlock(8 * k, 8 * k + 8, stride=min(k, 2), norm=norm)] for k in (1, 2, 3, 4)]


def tiny_config(kind="faster_rcnn", methods=""):
    cfg = deepcopy(_tiny_config(kind))
    add_methods(cfg, methods)
    if cfg.model.get("zoom"):
        shrink_zoom(cfg.model.zoom)
    if branch := slots_of(cfg.model).get("iou_branch"):
        branch.head.fc_dims = [32]
        branch.jitter.boxes_per_image = 16
    return cfg


TINY_ZOOM = {
    "network.backbone.name": "test_convnext",
    "network.backbone.pretrained": False,
    "network.backbone.freeze_at": 0,
    "network.crop_size": 48,
    "network.width": 16,
}


def shrink_zoom(zoom):
    for key, value in TINY_ZOOM.items():
        OmegaConf.update(zoom, key, value)


def tiny_zoom_overrides():
    return [f"model.zoom.{key}={value}" for key, value in TINY_ZOOM.items()]


ZOOM_SETTINGS = [
    *tiny_zoom_overrides(),
    "train.max_iter=250",
    "train.amp.enabled=False",
    "optimizer.lr=2e-3",
]


def tiny_model(kind="faster_rcnn", methods=""):
    return build(tiny_config(kind, methods), "model")


def save_run(cfg, folder, settings=None):
    """A run folder of random weights, scaled up so that boxes and scores differ."""
    for key, value in (settings or {}).items():
        OmegaConf.update(cfg, key, value)
    cfg.dataloader.test.mapper.augmentations[0].update(short_edge_length=75, max_size=130)
    expand_backbone(cfg)
    model = build(cfg, "model", **without_downloads(cfg.model))
    for name, tensor in model.state_dict().items():
        if name.endswith(("cls_score.weight", "logits.weight", "_pred.weight", "predictor.weight")):
            tensor *= 8
        elif name in ("zoom.class_counts", "zoom.object_buckets"):
            tensor += 1
    folder.mkdir()
    save_config(cfg, folder / "config.yaml")
    classes = [{"id": k + 1, "name": f"class {k}"} for k in range(CLASSES)]
    write_weights(folder / "model_final.pth", Weights("", model.state_dict(), classes=classes))
    return folder


def losses_of(model, batch, seed=0):
    torch.manual_seed(seed)
    with EventStorage():
        return model.train()(batch)


def detections_of(model, batch):
    with torch.no_grad():
        return [output["instances"] for output in model.eval()(batch)]


def fields(instances):
    return {name: getattr(x, "tensor", x) for name, x in instances.get_fields().items()}
