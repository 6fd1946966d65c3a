"""The table of methods, which any package can add to."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from omegaconf import DictConfig

from ..errors import UserError, nearest

MAX_NUMBER = 8


@dataclass(frozen=True)
class Method:
    name: str
    description: str
    edit: Callable[..., Any] | None
    needs: tuple[str, ...]
    two_stage_only: bool
    test_only: bool
    takes_number: bool
    part: str
    yacs: Mapping[str, Any]


METHODS: dict[str, Method] = {}


def register_method(
    name: str,
    description: str,
    edit: Callable[..., Any] | None = None,
    *,
    needs: Iterable[str] = (),
    two_stage_only: bool = False,
    test_only: bool = False,
    takes_number: bool = False,
    part: str = "",
    yacs: Mapping[str, Any] | None = None,
) -> None:
    """Adds a word for `--methods` and `add_methods`. Methods apply in the order of registration.

    Args:
        edit: changes a LazyConfig in place: its `model` and, where it has them, its `optimizer`,
            `lr_multiplier`, `train` and `dataloader`. A second call should change nothing more.
            Without an edit the method is a bundle of `needs`, less those that a model cannot take.
        needs: methods that are applied with it, and before it.
        test_only: it changes no weight, so `compare` shares its training.
        takes_number: "name:4" calls `edit(cfg, 4)`, and "name" calls `edit(cfg, None)`.
        part: the name of a module that it adds and that `freeze` trains, which must have
            `losses(features, targets)`.
        yacs: settings such as {"SOLVER.MAX_ITER": 1500} for a `CfgNode`, as `DefaultTrainer`
            takes only the model from `edit`.
    """
    if name in METHODS and METHODS[name].description != description:
        raise ValueError(f"there already is a method {name}: {METHODS[name].description}")
    if not name.isidentifier():
        raise ValueError(f"a method's name must be one word, not {name!r}")
    needs = tuple(parse(needs))
    flags = two_stage_only, test_only, takes_number
    METHODS[name] = Method(name, description, edit, needs, *flags, part, yacs or {})


def parse(methods: str | Iterable[str]) -> dict[str, int | None]:
    """ "cascade:4,libra" -> {"cascade": 4, "libra": None}."""
    words = methods.split(",") if isinstance(methods, str) else methods
    parsed: dict[str, int | None] = {}
    for word in filter(None, map(str.strip, words)):
        name, colon, count = word.partition(":")
        if name not in METHODS:
            hint = nearest(name, METHODS)
            raise UserError(f"unknown method {name!r}.{hint} --list-methods shows them all.")
        if colon and not (
            METHODS[name].takes_number and count in map(str, range(1, MAX_NUMBER + 1))
        ):
            takers = ", ".join(entry.name for entry in METHODS.values() if entry.takes_number)
            raise UserError(f"{word!r}: only {takers} takes a number, from 1 to {MAX_NUMBER}")
        number = int(count) if colon else None
        if parsed.setdefault(name, number) != number:
            raise UserError(f"{name} is given twice, with different numbers")
    return parsed


def expand(names: Iterable[str], *, two_stage: bool, frozen: bool) -> list[str]:
    """The methods that `names` stand for and need, in the order of application."""
    chosen, pending = set(), list(names)
    while pending:
        method = METHODS[pending.pop()]
        if method.edit is None:
            # A frozen box head must keep the pooling that it was trained with.
            members = set(method.needs) - ({"prroi_pool"} if frozen else set())
            pending += [name for name in members if two_stage or not METHODS[name].two_stage_only]
        elif method.two_stage_only and not two_stage:
            raise UserError(
                f"{method.name} works on the ROI heads of an R-CNN, and this model has none"
            )
        else:
            chosen.add(method.name)
            pending += method.needs
    return sorted((name for name in METHODS if name in chosen), key=lambda name: name == "freeze")


def apply_methods(cfg: DictConfig, methods: str | Iterable[str]) -> None:
    """Edits a whole LazyConfig. `freeze` is told the parts that the other methods add."""
    typed = parse(methods)
    frozen = "freeze" in typed or bool(cfg.model.get("freeze_detector"))
    chosen = [
        METHODS[name] for name in expand(typed, two_stage="roi_heads" in cfg.model, frozen=frozen)
    ]
    parts = sorted({entry.part for entry in chosen if entry.part and not entry.test_only})
    for method in chosen:
        assert method.edit is not None
        extra: list[Any] = []
        if method.takes_number:
            extra = [typed.get(method.name)]
        elif method.name == "freeze":
            extra = [parts]
        try:
            method.edit(cfg, *extra)
        except UserError as error:
            raise UserError(f"{method.name}: {error}") from error


def describe() -> str:
    lines = []
    for method in sorted(METHODS.values(), key=lambda entry: entry.edit is not None):
        parts = "" if method.edit else f" = {' + '.join(method.needs)}"
        limit = " (R-CNN only)" if method.two_stage_only else ""
        lines.append(f"{method.name:<14}{method.description}{parts}{limit}")
    return "\n".join(lines)


def method(name: str, description: str, **record: Any) -> Callable[[Callable], Callable]:
    """:func:`register_method` as a decorator of the edit."""

    def register(edit: Callable) -> Callable:
        register_method(name, description, edit, **record)
        return edit

    return register
