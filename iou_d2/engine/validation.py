"""Runs a model over the validation data, in one process or several."""

import json
import logging
import math
from collections.abc import Callable

from detectron2.evaluation import DatasetEvaluators
from detectron2.evaluation.testing import flatten_results_dict
from detectron2.utils import comm
from omegaconf import DictConfig
from torch import nn
from tqdm import tqdm

from ..config import save_config
from ..data.dataset import Dataset
from ..errors import UserError, listing
from ..evaluation import RecoveryScorer
from ..evaluation.evaluator import HEADLINE, CocoScorer
from ..files import write_json, write_text
from ..inference import open_run
from ..inference.model import has_masks
from ..lazy import branches, build, calls, plain
from ..planning import Choice, apply_plan
from . import builders
from .run_folder import RunFolder
from .setup import absolute_paths, check_numbers

logger = logging.getLogger(__name__)


class Validation:
    """A config's test loader and evaluator. `dataset` is None if the loader has its own."""

    def __init__(self, cfg: DictConfig, dataset: Dataset | None, model: nn.Module) -> None:
        self.dataset = dataset
        self.source = dataset.source if dataset else "dataloader.test"
        self.fingerprint = dataset.fingerprint(with_pixels=False) if dataset else ""
        self.loader = builders.build_loader(cfg, "val", dataset)
        node = cfg.dataloader.evaluator
        by_name = any("dataset_name" in branch for _, branch in branches(plain(node)))
        if by_name and (cfg.data.val_json or cfg.data.path):
            raise UserError("dataloader.evaluator scores a data set by name, not the one in `data`")
        ours = (
            {"dataset": dataset}
            if dataset and (calls(node, CocoScorer) or calls(node, RecoveryScorer))
            else {}
        )
        built = build(cfg, "dataloader.evaluator", **ours)
        self.evaluator = DatasetEvaluators(built) if isinstance(built, list) else built
        if isinstance(built, CocoScorer):  # fails now rather than after a training
            heads = getattr(model, "roi_heads", None)
            built.scorable(has_masks(model), getattr(heads, "keypoint_on", False))

    def __call__(self, model: Callable, weights: str, folder: RunFolder) -> dict[str, float]:
        """Also saves the results."""
        metrics = self.metrics(model, weights)
        if isinstance(self.evaluator, CocoScorer) and comm.is_main_process():
            write_json(folder.results, self.evaluator.results)
        return metrics

    def metrics(self, model: Callable, weights: str) -> dict[str, float]:
        """Such as "bbox/AP", in the main process. `weights` names what is scored."""
        logger.info(f"Scoring {weights} on {self.source}")
        self.evaluator.reset()
        quiet = not comm.is_main_process()
        for inputs in tqdm(self.loader, "Evaluating", leave=False, disable=quiet, mininterval=1):
            self.evaluator.process(inputs, model(inputs))
        results = self.evaluator.evaluate() or {}
        flat = flatten_results_dict(results).items()
        metrics = {name: float(value) for name, value in flat if math.isfinite(value)}
        _log(metrics)
        return metrics


def _log(metrics: dict[str, float]) -> None:
    by_task: dict[str, dict[str, float]] = {}
    for key, value in metrics.items():
        task, _, name = key.partition("/")
        by_task.setdefault(task, {})[name] = value
    for task, values in by_task.items():
        headline = [f"{name} {values[name]:.2f}" for name in HEADLINE if name in values]
        everything = [f"{name} {value:.3f}" for name, value in values.items()]
        logger.info(f"{task}: {'  '.join(headline or everything)}")


def raise_for_skipped(*loaders: object) -> None:
    """At the end of a job, once all that could be done is saved."""
    own = [failure for loader in loaders for failure in getattr(loader, "failures", ())]
    if failures := sorted({failure for share in comm.all_gather(own) for failure in share}):
        raise UserError(f"the job is done, but without {len(failures)} images:{listing(failures)}")


def run_evaluation(cfg: DictConfig) -> dict[str, float]:
    """Evaluates `train.init_checkpoint`. The metrics are returned in the main process."""
    check_numbers(cfg)
    if not cfg.train.init_checkpoint:
        raise UserError("evaluation needs train.init_checkpoint")
    # Its saved form names the weights that it scored, unlike a training's.
    apply_plan(cfg, [absolute_paths(cfg), Choice({"evaluated": True})])
    val = builders.read_data(cfg, "val").val
    if val is None and builders.dataset_node(cfg, "val"):
        raise UserError("evaluation needs data.val_json or data.path")
    trained = open_run(cfg, data=val)
    val = val and builders.as_configured(cfg, "val", val, trained.run.categories)
    validation = Validation(cfg, val, trained.model)
    folder = RunFolder(cfg.train.output_dir).for_evaluation()
    comm.synchronize()  # every process has chosen the folder before one creates it
    with folder.owned():
        folder.start_logging()
        metrics = validation(trained, cfg.train.init_checkpoint, folder)
        if comm.is_main_process():
            save_config(cfg, folder.config)
            scored = {"weights": cfg.train.init_checkpoint, "data": validation.source}
            write_text(folder.metrics, json.dumps({"iteration": 0, **metrics, **scored}) + "\n")
            logger.info(f"The results are in {folder.path}")
    raise_for_skipped(validation.loader)
    return metrics
