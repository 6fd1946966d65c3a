"""The `pred_masks` that zoom gives."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .patches import Patch


class CroppedMasks:
    """Reads like an [R, H, W] bool tensor on the CPU, but holds only a patch for each object.

    `masks[k]` is one [H, W] tensor, and any other choice of rows is `CroppedMasks` again.
    :attr:`tensor` takes the memory of all, and so do NumPy and a tensor's methods, such as `sum`.
    """

    def __init__(self, patches: Sequence[Patch], image_size: Sequence[int]) -> None:
        self.patches, self.image_size = list(patches), tuple(image_size)

    @property
    def shape(self) -> torch.Size:
        return torch.Size([len(self), *self.image_size])

    @property
    def tensor(self) -> Tensor:
        masks = np.zeros(self.shape, bool)
        for mask, patch in zip(masks, self.patches, strict=True):
            mask[patch.region] = patch.pixels
        return torch.from_numpy(masks)

    def __len__(self) -> int:
        return len(self.patches)

    def __getitem__(self, rows: Any) -> Any:
        if isinstance(rows, tuple):
            return self.tensor[rows]
        if isinstance(rows, Tensor):
            rows = rows.numpy(force=True)
        chosen = np.arange(len(self))[rows]
        masks = CroppedMasks([self.patches[k] for k in chosen.flat], self.image_size)
        return masks if chosen.ndim else masks.tensor[0]

    def __iter__(self) -> Iterator[Tensor]:
        return map(self.__getitem__, range(len(self)))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.tensor.numpy(), dtype)

    def __getattr__(self, name: str) -> Any:
        # A method that works in place would change only a copy.
        if name.startswith("_") or name.endswith("_") or not hasattr(Tensor, name):
            raise AttributeError(f"CroppedMasks has no {name!r}")
        return getattr(self.tensor, name)

    def __repr__(self) -> str:
        return f"CroppedMasks({list(self.shape)})"

    def to(self, *_: Any, **__: Any) -> "CroppedMasks":
        """They stay on the CPU, as Detectron2's `PolygonMasks` do."""
        return self

    cpu = to

    @staticmethod
    def cat(parts: Sequence["CroppedMasks"]) -> "CroppedMasks":
        return CroppedMasks(
            [patch for part in parts for patch in part.patches], parts[0].image_size
        )


def patches_of(masks: CroppedMasks | Tensor) -> list[Patch]:
    """For either kind of `pred_masks`. A mask head of Detectron2's gives a tensor."""
    if isinstance(masks, CroppedMasks):
        return masks.patches
    return [Patch(0, 0, mask) for mask in masks.numpy(force=True)]
