"""Runs a model over the validation data, in one process or several."""

import json
import logging
import math

from detectron2.evaluation import DatasetEvaluators
from detectron2.evaluation.testing import flatten_results_dict
from detectron2.utils import comm
from omegaconf import DictConfig
from torch import nn
from tqdm import tqdm

from ..checkpoint.files import read_weights
from ..config import fitting, save_config
from ..data.dataset import Dataset
from ..errors import UserError, listing
from ..evaluation.evaluator import HEADLINE, CocoScorer
from ..files import write_json, write_text
from ..lazy import branches, build, calls, plain
from . import builders
from .hardware import inferring, mixed_dtype
from .run_folder import RunFolder

logger = logging.getLogger(__name__)


class Validation:
    """A config's test loader and evaluator. `dataset` is None if the loader has its own."""

    def __init__(self, cfg: DictConfig, dataset: Dataset | None, model: nn.Module) -> None:
        self.model, self.source = model, dataset.source if dataset else "dataloader.test"
        self.fingerprint = dataset.fingerprint(with_pixels=False) if dataset else ""
        self.dtype = mixed_dtype(cfg.train.amp, next(model.parameters()).device, training=False)
        self.loader = builders.build_loader(cfg, "val", dataset)
        node = cfg.dataloader.evaluator
        by_name = any("dataset_name" in x for _, x in branches(plain(node)))
        if by_name and (cfg.data.val_json or cfg.data.path):
            raise UserError("dataloader.evaluator scores a data set by name, not the one in `data`")
        ours = {"dataset": dataset} if dataset and calls(node, CocoScorer) else {}
        built = build(cfg, "dataloader.evaluator", **ours)
        self.evaluator = DatasetEvaluators(built) if isinstance(built, list) else built
        if isinstance(built, CocoScorer):  # fails now rather than after a training
            heads = getattr(model, "roi_heads", None)
            built.scorable(*(getattr(heads, x, False) for x in ("mask_on", "keypoint_on")))

    def __call__(self, weights: str, folder: RunFolder) -> dict[str, float]:
        """Metrics such as "bbox/AP", in the main process. `weights` names what is scored."""
        logger.info(f"Scoring {weights} on {self.source}")
        self.evaluator.reset()
        quiet = not comm.is_main_process()
        with inferring(self.model, self.dtype):
            for inputs in tqdm(
                self.loader, "Evaluating", leave=False, disable=quiet, mininterval=1
            ):
                self.evaluator.process(inputs, self.model(inputs))
        results = self.evaluator.evaluate() or {}
        if isinstance(self.evaluator, CocoScorer) and not quiet:
            write_json(folder.results, self.evaluator.results)
        flat = {name: float(x) for name, x in flatten_results_dict(results).items()}
        metrics = {name: x for name, x in flat.items() if math.isfinite(x)}
        for task in dict.fromkeys(x.partition("/")[0] for x in metrics):
            own = {
                x.partition("/")[2]: y for x, y in metrics.items() if x.partition("/")[0] == task
            }
            shown = [f"{x} {own[x]:.2f}" for x in HEADLINE if x in own]
            logger.info(f"{task}: " + "  ".join(shown or (f"{x} {y:.3f}" for x, y in own.items())))
        return metrics


def raise_for_skipped(*loaders: object) -> None:
    """At the end of a job, once all that could be done is saved."""
    own = [x for loader in loaders for x in getattr(loader, "failures", ())]
    if failures := sorted({x for share in comm.all_gather(own) for x in share}):
        raise UserError(f"the job is done, but without {len(failures)} images:{listing(failures)}")


def open_for_evaluation(cfg: DictConfig) -> tuple[nn.Module, Dataset | None]:
    """Fits `cfg`, and gives the model in `train.init_checkpoint` and the validation data."""
    fitting.check_and_pin(cfg)
    if not cfg.train.init_checkpoint:
        raise UserError("evaluation needs train.init_checkpoint")
    weights = read_weights(cfg.train.init_checkpoint)
    # Detectron2's checkpoints do not name their classes, which are those of the training data.
    with_train = not (weights.classes or cfg.data.classes) and (
        cfg.data.train_json or cfg.data.path
    )
    wanted: list[builders.Split] = ["train", "val"] if with_train else ["val"]
    splits = builders.read_data(cfg, *wanted)
    if splits.val is None and builders.dataset_node(cfg, "val"):
        raise UserError("evaluation needs data.val_json or data.path")
    if splits.val is None and not weights.classes:
        classes = builders.classes_without_data(cfg, "val")
    else:
        classes = builders.classes_of(cfg, weights, [splits.train, splits.val])
    fitting.apply_shorthands(cfg)
    fitting.set_classes(cfg, classes)
    fitting.raise_limits(cfg, splits.val.detection_limit() if splits.val else 0)
    model = builders.build_model(cfg, weights, classes, "all")
    return model, splits.val and builders.as_configured(cfg, "val", splits.val, classes)


def run_evaluation(cfg: DictConfig) -> dict[str, float]:
    """Evaluates `train.init_checkpoint`. The metrics are returned in the main process."""
    cfg.evaluated = True  # its saved form names the weights that it scored, unlike a training's
    model, val = open_for_evaluation(cfg)
    validation = Validation(cfg, val, model)
    folder = RunFolder(cfg.train.output_dir).for_evaluation()
    comm.synchronize()  # every process has chosen the folder before one creates it
    with folder.owned():
        folder.start_logging()
        metrics = validation(cfg.train.init_checkpoint, folder)
        if comm.is_main_process():
            save_config(cfg, folder.config)
            scored = {"weights": cfg.train.init_checkpoint, "data": validation.source}
            write_text(folder.metrics, json.dumps({"iteration": 0, **metrics, **scored}) + "\n")
            logger.info(f"The results are in {folder.path}")
    raise_for_skipped(validation.loader)
    return metrics
