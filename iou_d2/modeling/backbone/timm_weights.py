"""Where a timm backbone's pretrained weights come from, and under what licence."""

from pathlib import Path
from typing import Any, NamedTuple

from ...downloads import hub_file
from ...errors import UserError, nearest

_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")


class Origin(NamedTuple):
    """`licence` is the publisher's tag. The terms of the training data may apply as well."""

    name: str
    licence: str


def published(name: str) -> Any:
    """timm's `PretrainedCfg` for one of its own names."""
    import timm  # which takes a while

    architecture, _, tag = name.partition(".")
    if not timm.is_model(architecture):
        hint = nearest(architecture, timm.list_models())
        raise UserError(f"timm has no model {name!r}.{hint} timm.list_pretrained() has the names.")
    try:
        return timm.get_pretrained_cfg(name) or timm.models.PretrainedCfg()
    except RuntimeError:
        tags = ", ".join(timm.list_pretrained(f"{architecture}.*"))
        raise UserError(f"{architecture} has no weights {tag!r}. There are: {tags}") from None


def origin_of(name: str, init_checkpoint: str = "", licence: str | None = None) -> Origin:
    if init_checkpoint or is_a_source(name):
        return Origin(init_checkpoint or name, licence or "unknown")
    settings = published(name)
    if settings.tag:
        name = f"{settings.architecture}.{settings.tag}"
    return Origin(name, licence or settings.license or "unknown")


def is_a_source(name: str) -> bool:
    """Such as hf-hub:owner/name or local-dir:folder, as opposed to one of timm's own names."""
    return ":" in name


def arguments_from(source: str) -> dict[str, Any]:
    """Those of `TimmBackbone` that build the same model when `source` is out of reach."""
    import timm

    kind, place = timm.models.parse_model_name(source)
    folder = hub_file(place, "config.json").parent if kind == "hf-hub" else place
    try:
        described = timm.models.resolve_model_input_args(f"local-dir:{folder}")
    except (OSError, ValueError, LookupError, RuntimeError, TypeError) as error:
        raise UserError(f"cannot read the config.json of {source}: {error}") from error
    settings, options = described["pretrained_cfg"], described.get("pretrained_model_args", {})
    if settings.get("fixed_input_size"):
        options = {"img_size": list(settings["input_size"][1:])} | options
    return {
        "name": described["model_name"],
        "init_checkpoint": f"{kind}:{place}",
        "licence": settings.get("license"),
        "weights_mean": list(settings["mean"]),
        "weights_std": list(settings["std"]),
        "options": options,
    }


def location_of(name: str, init_checkpoint: str, cache_dir: str | None) -> dict[str, Any]:
    """What to lay over timm's `pretrained_cfg`, so that it loads a file that is already here."""
    if init_checkpoint.startswith("local-dir:"):
        return {"source": "local-dir", "file": init_checkpoint.removeprefix("local-dir:")}
    if init_checkpoint.startswith("hf-hub:"):
        repository = init_checkpoint.removeprefix("hf-hub:")
    elif init_checkpoint:
        if not Path(init_checkpoint).is_file():
            raise UserError(f"there is no weights file {init_checkpoint}")
        return {"file": init_checkpoint}
    elif not (repository := published(name).hf_hub_id):
        return {}  # a few are at an address of their own, which timm fetches
    try:
        return {"file": str(hub_file(repository, *_WEIGHT_FILES, cache_dir=cache_dir))}
    except UserError as error:
        raise UserError(
            f"{error}. To use a local file, set `init_checkpoint` on each backbone, as in "
            "model.backbone.bottom_up.init_checkpoint=FILE and "
            "model.zoom.network.backbone.init_checkpoint=FILE."
        ) from error
