"""Lets `torch.export` capture Detectron2's code, whose files stay as they are.

The numbers of proposals and detections are unknown while a model is captured. Detectron2 takes
`len` of them and asks whether they are zero, and it pads images by way of a tensor of their sizes.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
from detectron2.modeling.roi_heads import mask_head
from detectron2.structures import ImageList, Instances
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode


@contextmanager
def capturable_detectron2() -> Iterator[None]:
    with (
        patch.object(Instances, "set", _set_unchecked),
        patch.object(mask_head, "len", _symbolic_len, create=True),
        patch.object(ImageList, "from_tensors", _padded),
        _UnknownCounts(),
    ):
        yield


def _set_unchecked(instances: Instances, name: str, value: Any) -> None:
    instances.get_fields()[name] = value


def _symbolic_len(sized: Any) -> int:
    """The built-in insists on a plain integer."""
    return sized.__len__()


def _padded(
    tensors: Sequence[Tensor],
    size_divisibility: int = 0,
    pad_value: float = 0.0,
    padding_constraints: dict[str, int] | None = None,
) -> ImageList:
    (image,), constraints = tensors, padding_constraints or {}
    height, width = image.shape[1:]
    step = max(1, constraints.get("size_divisibility", size_divisibility))
    square = constraints.get("square_size", 0)
    full_height, full_width = (
        ((square or side) + step - 1) // step * step for side in (height, width)
    )
    padded = F.pad(image, (0, full_width - width, 0, full_height - height), value=pad_value)
    return ImageList(padded[None], [(height, width)])


class _UnknownCounts(TorchFunctionMode):
    def __torch_function__(
        self, function: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        if function is Tensor.split and isinstance(args[1], list) and len(args[1]) == 1:
            return (args[0],)  # all the rows are the one image's
        if function is torch.meshgrid and not (kwargs or {}).get("indexing"):
            return function(*args, indexing="ij")  # which it warns that it assumes
        result = function(*args, **(kwargs or {}))
        if function is Tensor.numel:
            # The general branch also serves empty tensors, and the graph keeps no assertion.
            torch._check(result != 0)
        return result
