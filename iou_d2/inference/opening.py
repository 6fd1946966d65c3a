"""From a run folder, or a config that names its weights, to a model that is ready to use."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from detectron2.config import LazyCall as L
from omegaconf import DictConfig

from ..calibration import Calibration
from ..checkpoint.files import Weights, read_weights
from ..config.loading import load_run_config
from ..data.dataset import Category, Dataset
from ..devices import mixed_dtype
from ..engine import builders
from ..engine.run_folder import RunFolder
from ..errors import UserError
from ..lazy import build, plain, slots_of
from ..modeling import BoxRefiner, views
from ..planning import apply_plan, classes_choice
from .model import InferenceSettings, TrainedModel

_HARMLESS_KEYS = ("data.", "train.device", "train.amp", "train.compile", "train.masks")


@dataclass(frozen=True, kw_only=True)
class Run:
    """What a trained model came from."""

    cfg: DictConfig
    folder: RunFolder
    weights_file: str
    categories: list[Category]
    has_ids: bool  # whether the categories' ids are the training data's
    options: list[str]  # the methods and overrides that may change its detections


def open_run(
    source: str | Path | DictConfig,
    *,
    checkpoint: str | None = None,
    methods: str = "",
    overrides: Iterable[str] = (),
    classes: Sequence[str] | None = None,
    trust: bool = False,
    score_thresh: float | None = None,
    same_pixel_size: bool = False,
    accelerate: bool = True,
    zoom_only: bool = False,
    calibrated: bool = True,
    data: Dataset | None = None,
) -> TrainedModel:
    """
    Args:
        source: a folder with config.yaml and weights, which may have moved and needs no data. Or
            a loaded config, whose `train.init_checkpoint` is then opened.
        checkpoint: a file in the folder. The default is model_final.pth.
        methods, overrides: as for train_net.py, such as "soft_nms" and ["train.device=cpu"].
        classes: names in the model's order, for a checkpoint that Detectron2 wrote.
        trust: lets the run's config call code of its owner's.
        score_thresh: the least score to return. The default is the config's.
        same_pixel_size: objects have as many pixels as in training, whatever an image's size.
        accelerate: False leaves the model's layers and the process's allocator as they are.
        zoom_only: builds no detector, if the run has zoom.
        calibrated: False leaves the predicted IoUs as the model gives them.
        data: what will be scored. The limits make room for its densest image.
    """
    if score_thresh is not None and not 0 <= score_thresh <= 1:
        raise UserError(f"the score threshold must be from 0 to 1, not {score_thresh}")
    overrides = list(overrides)
    if isinstance(source, DictConfig):
        cfg, folder = source, RunFolder(source.train.output_dir)
        weights = read_weights(cfg.train.init_checkpoint)
    else:
        folder = RunFolder(source)
        if not folder.config.is_file():
            raise UserError(f"{source} is not a run folder: it has no {folder.config.name}")
        cfg = load_run_config(folder.config, methods, ["train.device=auto", *overrides], trust)
        weights = read_weights(str(folder.path / checkpoint if checkpoint else folder.final))
    categories, has_ids = _categories(cfg, weights, classes, data)
    apply_plan(cfg, [classes_choice(cfg, categories)])
    run = Run(
        cfg=cfg,
        folder=folder,
        weights_file=weights.source,
        categories=categories,
        has_ids=has_ids,
        options=_options(methods, overrides),
    )

    if zoom_only and cfg.model.get("zoom"):
        cfg, weights = _zoom_alone(cfg, weights)
    model = builders.build_model(cfg, weights, categories, "all", accelerate).eval()
    settings = replace(build_settings(cfg, model, data), score_thresh=score_thresh)
    if calibrated:
        settings = replace(settings, calibration=Calibration.load(Path(weights.source)))
    if same_pixel_size:
        if settings.scales is None:
            raise UserError("the same pixel size needs a run that has `train.scales`")
        settings = replace(settings, scales=replace(settings.scales, same_pixel_size=True))
    return TrainedModel(model, settings, run)


def _options(methods: str, overrides: list[str]) -> list[str]:
    changing = [word for word in overrides if not word.startswith(_HARMLESS_KEYS)]
    return sorted([*filter(None, methods.split(",")), *changing])


def build_settings(cfg: DictConfig, model: Any, data: Dataset | None = None) -> InferenceSettings:
    return InferenceSettings(
        dtype=mixed_dtype(cfg.train.amp, model.device, training=False),
        max_detections=max(cfg.train.max_detections or 0, data.detection_limit() if data else 0),
        kept_limits=views.limits_among(cfg.get("overridden", ())),
        scales=build(cfg, "train.scales") if "backbone" in cfg.model else None,
    )


def _categories(
    cfg: DictConfig, weights: Weights, names: Sequence[str] | None, data: Dataset | None
) -> tuple[list[Category], bool]:
    """Detectron2's checkpoints do not name their classes, which are those of the training data."""
    names, train = names or plain(cfg.data.classes), None
    if not weights.classes:
        with suppress(UserError):
            train = builders.read_data(cfg, "train").train
        if not (train or data) and builders.dataset_node(cfg, "val") is None:
            return builders.classes_without_data(cfg, "val", names), False
    return builders.classes_of(weights, names, train or data), bool(weights.classes or train)


def _zoom_alone(cfg: DictConfig, weights: Weights) -> tuple[DictConfig, Weights]:
    alone, model = deepcopy(cfg), cfg.model
    alone.model = L(BoxRefiner)(
        zoom=model.zoom, num_classes=slots_of(model).num_classes, input_format=model.input_format
    )
    alone.model.zoom.network.num_classes = alone.model.num_classes
    tensors = {name: tensor for name, tensor in weights.tensors.items() if name.startswith("zoom.")}
    return alone, replace(weights, tensors=tensors)
