"""Brings the tensors of an earlier checkpoint format to today's names."""

from torch import Tensor

# Format 1's names for zoom's buffers.
_ZOOM_BUFFERS = {"seen": "class_counts", "met": "object_buckets"}


def rename_tensors(tensors: dict[str, Tensor], zoom_prefix: str = "zoom.") -> None:
    for old, new in _ZOOM_BUFFERS.items():
        if zoom_prefix + old in tensors:
            tensors[zoom_prefix + new] = tensors.pop(zoom_prefix + old)
