"""Zoom and freezing: the methods that also change how a model is fed and trained."""

from detectron2.solver import get_default_optimizer_params
from omegaconf import DictConfig, OmegaConf
from torch.optim import SGD

from ..data import ImageMapper
from ..errors import UserError
from ..lazy import calls, plain, slots_of, target_of
from ..model_zoo import get_config
from ..solver import parameter_groups
from .adapters import use_our_mappers, with_our_slots
from .registry import METHODS, method

# For zoom's weight matrices: the rate that box_refiner.py gives them, and SGD's counterpart.
_ADAPTIVE_RATE, _SGD_RATE = 2e-3, 5e-3


@method("zoom", "a small network looks at each box in the full-size image", part="zoom")
def _zoom(cfg: DictConfig) -> None:
    if cfg.model.get("zoom"):
        return
    model = with_our_slots(cfg.model)
    model.zoom = get_config("box_refiner.py").model.zoom
    owner = "roi_heads." if "roi_heads" in model else ""
    model.zoom.network.num_classes = f"${{...{owner}num_classes}}"
    fit_sections_to_zoom(cfg)


def fit_sections_to_zoom(cfg: DictConfig) -> None:
    """Gives it the full-size images and a rate of its own, unless the config says otherwise."""
    use_our_mappers(cfg, keep_original=True)
    params = OmegaConf.select(cfg, "optimizer.params")
    if params is not None and "zoom_lr" not in params:
        give_zoom_a_rate(cfg.optimizer)


def give_zoom_a_rate(optimizer: DictConfig) -> None:
    """Zoom shares nothing with the detector, so the detector's rate need not suit it."""
    if target_of(optimizer.params) is get_default_optimizer_params:
        optimizer.params.pop("base_lr", None)
        optimizer.params.update(_target_=parameter_groups, lr="${..lr}")
    if target_of(optimizer.params) is parameter_groups:
        matrix_rate = _SGD_RATE if calls(optimizer, SGD) else _ADAPTIVE_RATE
        optimizer.params.zoom_lr = matrix_rate / (optimizer.params.get("matrix_lr_factor") or 1)


@method(
    "freeze",
    "trains only what is attached to the detector in train.init_checkpoint, on a short schedule",
    yacs={
        "SOLVER.MAX_ITER": 1500,
        "SOLVER.IMS_PER_BATCH": 4,
        "SOLVER.BASE_LR": 0.01,
        "SOLVER.WARMUP_ITERS": 50,
        "SOLVER.LR_SCHEDULER_NAME": "WarmupCosineLR",
        "SOLVER.REFERENCE_WORLD_SIZE": 0,
        "SOLVER.CLIP_GRADIENTS.ENABLED": True,
        "SOLVER.CLIP_GRADIENTS.CLIP_TYPE": "norm",
    },
)
def _freeze(cfg: DictConfig, added: list[str]) -> None:
    model = with_our_slots(cfg.model)
    known = {entry.part for entry in METHODS.values() if entry.part}
    parts = added or sorted(part for part in known if model.get(part) or slots_of(model).get(part))
    if not parts:
        raise UserError("it leaves nothing to train: add zoom, iou_net or iou_net_plus")
    before = model.get("freeze_detector")
    if before and (not added or plain(before) == parts):
        return
    model.freeze_detector = parts
    if "train" not in cfg:
        return
    # The detector's own optimiser and schedule were tuned for another job.
    recipe = get_config("box_refiner.py" if parts == ["zoom"] else "common/attached.py")
    cfg.update(optimizer=recipe.optimizer, lr_multiplier=recipe.lr_multiplier)
    cfg.train.update({key: recipe.train[key] for key in ("max_iter", "clip_grad_norm")})
    cfg.train.update({key: None for key in ("epochs", "ema") if key in cfg.train})
    if "zoom" in parts and len(parts) > 1:
        give_zoom_a_rate(cfg.optimizer)
    if (loader := OmegaConf.select(cfg, "dataloader.train")) is not None:
        loader.total_batch_size = recipe.dataloader.train.total_batch_size
        if target_of(loader.get("mapper")) is ImageMapper:
            loader.mapper.augment = parts != ["zoom"]
