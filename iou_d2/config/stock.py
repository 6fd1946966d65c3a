"""Completes a LazyConfig, ours or Detectron2's, with what our commands read."""

import re
from typing import Any

from detectron2.config import LazyCall as L
from detectron2.data import get_detection_dataset_dicts
from detectron2.evaluation import COCOEvaluator
from detectron2.solver import WarmupParamScheduler
from fvcore.common.param_scheduler import MultiStepParamScheduler
from omegaconf import DictConfig, OmegaConf

from ..errors import UserError, nearest
from ..lazy import leaves, plain, target_of
from ..methods.adapters import adopt_model, use_our_mappers
from ..methods.zoom_and_freeze import fit_sections_to_zoom
from ..model_zoo import get_config
from ..solver import Warmup


def adopt_config(cfg: DictConfig) -> None:
    """Adds what `cfg` lacks. Only Detectron2's own classes give way to ours, which do the same."""
    if not isinstance(cfg.get("model"), DictConfig):
        raise UserError("the config has no `model`")
    adopt_model(cfg.model)
    defaults = get_config("common/data.py")
    defaults.update(get_config("common/train.py"), overridden=[])
    for section in ("optimizer", "lr_multiplier"):
        if section not in cfg:
            cfg[section] = get_config("common/optim.py")[
                "SGD" if section == "optimizer" else "steps_1x"
            ]
    if cfg.get("train", {}).get("device") == "cuda" and "data" not in cfg:
        cfg.train.device = "auto"  # every stock config says cuda
    _use_checked_data(cfg.get("dataloader", {}))
    for key in defaults:
        _add_missing(cfg, defaults, key)
    use_our_mappers(cfg)
    if cfg.model.get("zoom") and "backbone" in cfg.model and "format_version" not in cfg:
        fit_sections_to_zoom(cfg)  # it may have been added to the model alone

    schedule = cfg.lr_multiplier
    if (
        target_of(schedule) is WarmupParamScheduler
        and target_of(schedule.scheduler) is MultiStepParamScheduler
        and schedule.get("warmup_method", "linear") == "linear"
        and not schedule.get("rescale_interval")
    ):
        cfg.lr_multiplier = L(Warmup)(
            scheduler=schedule.scheduler,
            warmup_iters=round(schedule.warmup_length * cfg.train.max_iter),
            warmup_factor=schedule.warmup_factor,
            max_iter="${..train.max_iter}",
        )


def _use_checked_data(dataloader: Any) -> None:
    """Without its call, a node gets ours from the defaults, and keeps its arguments."""
    for split in ("train", "test"):
        dataset = dataloader.get(split, {}).get("dataset")
        if target_of(dataset) is get_detection_dataset_dicts and not dataset.get("proposal_files"):
            for key in ("_target_", "proposal_files", "check_consistency"):
                dataset.pop(key, None)
            dataset.setdefault("filter_empty", True)
    evaluator = dataloader.get("evaluator")
    if target_of(evaluator) is COCOEvaluator and "_target_" not in dataloader["test"]["dataset"]:
        names = plain(dataloader["test"]["dataset"].get("names"))
        if names in (evaluator.dataset_name, [evaluator.dataset_name]):
            kept = ("tasks", "max_dets_per_image", "kpt_oks_sigmas")
            dataloader["evaluator"] = {key: evaluator[key] for key in kept if key in evaluator}


def _add_missing(node: DictConfig, defaults: DictConfig, key: Any) -> None:
    ((_, default),) = defaults.items_ex(resolve=False, keys=[key])
    if key not in node.keys():  # noqa: SIM118, as `in` would resolve references
        node[key] = default
    elif isinstance(default, DictConfig) and isinstance(node[key], DictConfig):
        is_ours = "_target_" not in node[key]
        # Another loader than ours still has a data set, which may be waiting for our call.
        for name in default if is_ours else {"dataset"} & set(node[key]) & set(default):
            _add_missing(node[key], default, name)


def unread_keys(cfg: DictConfig) -> dict[str, str]:
    """Keys under `train` and `data` that neither we nor a reference read, each with a hint."""
    tree: Any = OmegaConf.to_container(cfg)
    known = {
        "train": get_config("common/train.py").train,
        "data": get_config("common/data.py").data,
    }
    names = [key for key, _ in leaves({k: plain(v) for k, v in known.items()})]
    references = re.findall(r"\$\{\.*([\w.]+)", str(tree))
    read = [*names, "train.ddp", "train.hooks", *(key for key in references if "." in key)]
    return {
        key: nearest(key, names)
        for key, _ in leaves({name: tree[name] for name in known})
        if not any(f"{key}.".startswith(f"{prefix}.") for prefix in read)
    }
