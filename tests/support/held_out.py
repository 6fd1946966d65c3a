"""Boxes of a model whose errors are known, and come in clusters."""

import numpy as np
import torch
from detectron2.structures import Instances

from iou_d2.calibration.held_out import BOX, HeldOut


def simulated(images, seed, boxes_per_image=8):
    """Its predicted IoU is too high. It says more of a box than the score does."""
    rng = np.random.default_rng(seed)
    counts = rng.geometric(1 / boxes_per_image, images)
    boxes = np.zeros(counts.sum(), BOX)
    boxes["image"] = image = np.repeat(np.arange(images), counts)
    quality = rng.normal(2, 0.7, len(boxes))

    def sigmoid(logits, noise):
        return 1 / (1 + np.exp(-logits - rng.normal(0, noise, len(boxes))))

    boxes["iou"] = sigmoid(quality + rng.normal(0, 0.3, images)[image], 0.2)
    boxes["pred_iou"], boxes["score"] = sigmoid(0.7 * quality + 1.2, 0.1), sigmoid(quality, 0.8)
    boxes["is_first"] = boxes["iou"] >= 0.5
    return HeldOut(boxes, images, len(boxes))


def as_detections(boxes):
    scores, ious = (torch.tensor(boxes[name].copy()) for name in ("score", "pred_iou"))
    return Instances((1, 1), scores=scores, pred_ious=ious)
