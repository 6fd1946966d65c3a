"""Reads YAML configs, as data unless they are trusted.

The loaders are PyYAML's own, as libyaml rejects the escapes of file names that are not UTF-8.
"""

import io
import os
import re
from pathlib import Path
from typing import IO, Any

import yaml
from detectron2.config import CfgNode

from ..errors import UserError
from ..files import absolute, read_bytes
from .trust import foreign, foreign_parts, is_timm_model, refusal, texts_in, without_resolvers

SHAPE_FIELDS = ("channels", "height", "width", "stride")
# Aliases let a few lines stand for billions of values. A run lists each held-out image once.
MAX_VALUES = 10**6

_PYTHON_TAG = "tag:yaml.org,2002:python/"


class _DataLoader(yaml.SafeLoader):
    """What a Python tag would make is only named."""

    def tagged(self, suffix: str, node: yaml.Node) -> Any:
        if suffix == "tuple" and isinstance(node, yaml.SequenceNode):
            return self.construct_sequence(node, deep=True)
        if suffix.startswith("name:"):
            name = suffix.removeprefix("name:")
            return {"_target_": "detectron2.utils.registry.locate", "name": name}
        return foreign(f"!!python/{suffix}")


class _ProgramLoader(yaml.UnsafeLoader):
    pass


def _shape(loader: Any, node: yaml.Node) -> dict[str, Any]:
    """A bare `ShapeSpec`, as either Detectron2 saved it: a dataclass or a named tuple."""
    if isinstance(node, yaml.MappingNode):
        fields = loader.construct_mapping(node)
    else:
        fields = dict(zip(SHAPE_FIELDS, loader.construct_sequence(node), strict=True))
    return {"_target_": "detectron2.layers.ShapeSpec", **fields}


_DataLoader.add_multi_constructor(_PYTHON_TAG, _DataLoader.tagged)
for _loader in (_DataLoader, _ProgramLoader):
    for _kind in ("object", "object/new"):
        _tag = f"{_PYTHON_TAG}{_kind}:detectron2.layers.shape_spec.ShapeSpec"
        _loader.add_constructor(_tag, _shape)


def read_as_program(path: Path) -> Any:
    return yaml.load(read_bytes(path), _ProgramLoader)


def read_as_data(path: Path) -> dict[str, Any]:
    """Built-in containers, with each Python tag and resolver marked as foreign."""
    count = 0

    def copied(value: Any) -> Any:
        nonlocal count
        if (count := count + 1) > MAX_VALUES:
            raise UserError(f"it holds more than the limit of {MAX_VALUES} values")
        if isinstance(value, dict):
            return {key: copied(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [copied(item) for item in value]
        return without_resolvers(value) if isinstance(value, str) else value

    tree = yaml.load(read_bytes(path), _DataLoader)
    if not isinstance(tree, dict):
        raise UserError("it holds no settings")
    return copied(tree)


def merge_as_data(yacs: CfgNode, path: Path) -> None:
    """`yacs.merge_from_file`, for a file whose bases are in its folder and that names no code."""
    folder = absolute(path).parent

    class InFolder(CfgNode):
        @classmethod
        def _open_cfg(cls, filename: str) -> IO[str]:  # fvcore's hook for other kinds of file
            if not Path(os.path.normpath(filename)).is_relative_to(folder):
                raise refusal([f"_BASE_: {filename}"])
            tree = read_as_data(Path(filename))
            if parts := foreign_parts(tree):
                raise refusal(parts)
            return io.StringIO(yaml.safe_dump(tree))

    merged = InFolder(yacs)
    merged.set_new_allowed(True)
    merged.merge_from_file(str(folder / path.name), allow_unsafe=False)
    yacs.merge_from_other_cfg(CfgNode(merged))
    # Values end up in a LazyConfig, where these would be calls or references. YACS has decoded
    # the Python literals in its strings by now, but those in OVERRIDES are decoded later.
    ours, merged.OUTPUT_DIR, merged.MODEL.WEIGHTS = merged.MODEL.IOU_D2, "", ""
    parts = [x for x in texts_in(merged) if re.search(r"_target_|\$\{", x)]
    parts += [f"MODEL.IOU_D2.OVERRIDES: {x}" for x in ours.OVERRIDES if re.search(r"[\\${]", x)]
    if ours.BACKBONE and not is_timm_model(ours.BACKBONE):
        parts.append(f"MODEL.IOU_D2.BACKBONE: {ours.BACKBONE}")
    if parts:
        raise refusal(parts)
