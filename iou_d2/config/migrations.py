"""Brings a saved config of an earlier format version to today's, with the meaning that it had."""

from omegaconf import DictConfig, OmegaConf

from ..lazy import timm_backbones
from .stock import unread_keys


def migrate(cfg: DictConfig, version: int) -> None:
    for step in (_from_1, _from_2)[version - 1 :]:
        step(cfg)


def _from_1(cfg: DictConfig) -> None:
    cfg.data.white_levels = {"uint16": 65536}
    for key in unread_keys(cfg):  # they were saved and ignored
        parent, _, name = key.rpartition(".")
        del OmegaConf.select(cfg, parent)[name]


def _from_2(cfg: DictConfig) -> None:
    """A timm stage was frozen only if it, or a later frozen one, was an output."""
    for prefix in timm_backbones(cfg.model):
        node = OmegaConf.select(cfg.model, prefix[:-1])
        if "out_features" in node and node.get("freeze_at", 0) > 1:
            outputs = [k for k in range(2, node.freeze_at + 1) if f"res{k}" in node.out_features]
            node.freeze_at = max(outputs, default=1)
