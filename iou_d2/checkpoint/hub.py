"""Lets Detectron2's own checkpointer load a ResNet from hf://owner/name."""

from pathlib import Path
from typing import Any
from urllib.parse import quote

import torch
from detectron2.utils.file_io import PathManager
from iopath.common.file_io import PathHandler, get_cache_dir

from ..files import replacing
from .files import read_weights


class HubResNets(PathHandler):
    """The weights expect RGB and ImageNet's normalisation, as the small configs have."""

    def _get_supported_prefixes(self) -> list[str]:
        return ["hf://"]

    def _get_local_path(self, path: str, **_: Any) -> str:
        local = Path(get_cache_dir(), "iou_d2", f"{quote(path, safe='')}.pth")
        if not local.exists():
            named = {
                f"backbone.bottom_up.{k}": tensor
                for k, tensor in read_weights(path).tensors.items()
            }
            with replacing(local) as file:
                torch.save({"model": named}, file)
        return str(local)


def register() -> None:
    PathManager.register_handler(HubResNets(), allow_override=True)
