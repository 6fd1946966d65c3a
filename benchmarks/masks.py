"""Scores zoom's masks beside those that a Mask R-CNN head and SAM give for the same boxes.

The runs must share their validation data. The times are for the masks of the boxes that zoom looks
at, from the image on. SAM needs the `transformers` package.
"""

import argparse
import logging
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from detectron2.structures import Boxes, Instances

from iou_d2 import Predictor
from iou_d2.analysis.diagnosis import Diagnosis
from iou_d2.analysis.mask_quality import mask_quality
from iou_d2.data.images import read_image
from iou_d2.engine.builders import as_configured, read_data
from iou_d2.evaluation.evaluator import to_results
from iou_d2.masks import CroppedMasks, Patch, patches_of

from .harness import show

_SAM, _SAM_BOXES = "facebook/sam2.1-hiera-tiny", 16  # in one pass


def _mask_rcnn(predictor: Predictor, image: np.ndarray, found: Instances) -> list[Patch]:
    inputs = predictor.prepare(image)
    size, boxes = inputs["image"].shape[1:], found.pred_boxes.clone()
    boxes.scale(size[1] / image.shape[1], size[0] / image.shape[0])
    given = Instances(size, pred_boxes=boxes, pred_classes=found.pred_classes)
    (output,) = predictor.model.inference([inputs], [given])
    return patches_of(output["instances"].pred_masks)


def _sam() -> Callable[[np.ndarray], Callable[[Boxes], list[Patch]]]:
    """Takes an image, and then its boxes."""
    from transformers import Sam2Model, Sam2Processor

    model = Sam2Model.from_pretrained(_SAM, use_kernels=False).eval()  # which need another package
    processor = Sam2Processor.from_pretrained(_SAM)

    def encode(bgr: np.ndarray) -> Callable[[Boxes], list[Patch]]:
        inputs = processor(images=bgr[..., ::-1].copy(), return_tensors="pt")
        pixels, sizes = inputs["pixel_values"], inputs["original_sizes"]
        features, scale = model.get_image_embeddings(pixels), pixels.shape[-1] / sizes.flip(1)

        def decode(boxes: Boxes) -> list[Patch]:
            patches = []
            for start in range(0, len(boxes), _SAM_BOXES):
                prompts = (boxes.tensor[start : start + _SAM_BOXES] * scale.repeat(1, 2))[None]
                outputs = model(
                    image_embeddings=features, input_boxes=prompts, multimask_output=False
                )
                patches += patches_of(
                    processor.post_process_masks(outputs.pred_masks, sizes)[0][:, 0]
                )
            return patches

        return decode

    return encode


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.masks", description=__doc__)
    parser.add_argument("runs", nargs="+", type=Path, help="of the default recipe, one a seed")
    parser.add_argument("--mask-rcnn", nargs="+", type=Path, default=[], help="as many")
    parser.add_argument("--sam", action="store_true")
    args = parser.parse_args()
    logging.disable()
    ours, heads = ([Predictor(run) for run in runs] for runs in (args.runs, args.mask_rcnn))
    cfg, encode = ours[0].cfg, _sam() if args.sam else None
    dataset = as_configured(cfg, "val", read_data(cfg, "val").val, ours[0].categories)
    results, seconds = defaultdict(list), Counter()

    def timed(name: str, share: float, call: Callable, *arguments: object) -> object:
        start, result = time.perf_counter(), call(*arguments)
        seconds[name] += share * (time.perf_counter() - start) / len(dataset)
        return result

    for record in dataset.records:
        image, share = read_image(record["file_name"]), 1 / len(ours)
        decode = encode and timed("SAM", 1, encode, image)
        for seed, predictor in enumerate(ours):
            found = predictor(image)["instances"]
            seen = found[found.pred_ious > 0]
            timed("zoom", share, predictor.refine, image, seen.pred_boxes, seen.pred_classes)
            masks = {"zoom": found.pred_masks.patches}
            if heads:
                timed("Mask R-CNN", share, _mask_rcnn, heads[seed], image, seen)
                masks["Mask R-CNN"] = _mask_rcnn(heads[seed], image, found)
            if decode:  # the weakest detections keep their boxes for masks, as with zoom
                drawn = iter(timed("SAM", share, decode, seen.pred_boxes))
                pairs = zip(masks["zoom"], found.pred_ious > 0, strict=True)
                masks["SAM"] = [next(drawn) if is_seen else own for own, is_seen in pairs]
            for name, patches in masks.items():
                found.pred_masks = CroppedMasks(patches, image.shape[:2])
                results[name, seed].append(to_results(found))

    rows = []
    for name in seconds:
        figures = []
        for own in (results[name, seed] for seed in range(len(ours))):
            quality = mask_quality(Diagnosis(dataset, own), own)["mask_metrics"]
            masks, boundaries = quality["masks"], quality["boundaries"]
            figures.append([masks["AP"], masks["AP90"], boundaries["AP"], quality["area_error"]])
        rows.append([name, *np.mean(figures, 0), 1000 * seconds[name]])
    show("Masks", ["from", "AP", "AP90", "Boundary AP", "area error, %", "ms an image"], rows)


if __name__ == "__main__":
    main()
