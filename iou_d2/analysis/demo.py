"""IoU-Net from nothing: no data set and no weights."""

import logging
from itertools import count
from pathlib import Path

from tabulate import tabulate

from ..config import load_config
from ..data.images import write_image
from ..data.shapes import generate
from ..engine.evaluation import HEADLINE, evaluate
from ..engine.run_folder import RunFolder
from ..engine.runs import load_for_evaluation, run_training
from .localisation import Localisation
from .report import examples_picture

logger = logging.getLogger(__name__)

_SIDE = 128
_VARIANTS = {"plain NMS": "", "+ guided NMS": "iou_nms", "+ refinement": "iou_nms,refine"}


def run_demo(output: Path, steps: int, images: int) -> None:
    runs = (RunFolder(output / ("run" if k == 1 else f"run_{k}")) for k in count(1))
    folder = next(run for run in runs if not run.path.exists())
    logger.info(f"Generating images in {output / 'data'}")
    train_json = generate(output / "data", "train", images, seed=0, side=_SIDE)
    val_json = generate(output / "data", "val", max(1, images // 8), seed=1, side=_SIDE)
    settings = [
        f"data.train_json={train_json}",
        f"data.val_json={val_json}",
        f"dataloader.train.mapper.augmentations.0.short_edge_length={_SIDE}",
        f"dataloader.test.mapper.augmentations.0.short_edge_length={_SIDE}",
        "model.roi_heads.batch_size_per_image=64",
        f"train.output_dir={folder.path}",
        f"train.max_iter={steps}",
        "train.log_period=50",
    ]
    config = "small/faster_rcnn_R_18_FPN_scratch.py"
    run_training(load_config(config, "iou_net", settings))

    rows = []
    for name, methods in _VARIANTS.items():
        cfg = load_config(
            config,
            f"prroi_pool,iou_head,{methods}",
            [*settings, f"train.init_checkpoint={folder.final}"],
        )
        model, val = load_for_evaluation(cfg)
        metrics = evaluate(model, cfg, val)
        rows.append([name, *(metrics[f"bbox/{key}"] for key in HEADLINE)])
    localisation = Localisation(model, val, with_steps=False)
    localisation.measure(cfg)
    logger.info(f"\n{tabulate(rows, ['', *HEADLINE], floatfmt='.1f')}\n")
    if localisation.examples:
        write_image(output / "before_after.png", examples_picture(localisation.examples, 8))
        logger.info(f"Boxes before and after: {output / 'before_after.png'}")
