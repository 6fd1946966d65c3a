"""Every method's name and meaning. Free of heavy imports, so that listing them is instant."""

from collections.abc import Iterable
from typing import NamedTuple

from .errors import UserError, nearest


class Method(NamedTuple):
    summary: str
    includes: tuple[str, ...] = ()
    two_stage_only: bool = False
    test_only: bool = False  # changes no weight


# Methods are applied in this order, structure first, whatever order they are typed in.
METHODS = {
    "cascade": Method("three box stages at rising IoU; cascade:N has N", two_stage_only=True),
    "integral": Method("three classifiers at rising IoU on the same boxes", two_stage_only=True),
    "iterative": Method(
        "runs the last box stage three times at test", two_stage_only=True, test_only=True
    ),
    "prroi_pool": Method("PrRoIPool in the box head", two_stage_only=True),
    "bfp": Method("Balanced Feature Pyramid, refined by attention"),
    "ohem": Method("trains on the boxes with the highest loss", two_stage_only=True),
    "iou_balanced": Method("negatives balanced by IoU, positives by object", two_stage_only=True),
    "balanced_l1": Method("Balanced L1 box loss"),
    "isr_p": Method("weighs positives by their IoU rank"),
    "isr_n": Method("chooses and weighs negatives by their score rank", two_stage_only=True),
    "carl": Method("classification-aware regression loss"),
    "iou_head": Method("predicts each detection's IoU"),
    "edge_head": Method(
        "the IoU head sees a margin and predicts where the edges belong", ("iou_head",)
    ),
    "iou_nms": Method("IoU-guided NMS", ("iou_head",), test_only=True),
    "vote": Method(
        "averages each detection with its duplicates and rescores it", ("iou_head",), test_only=True
    ),
    "refine": Method(
        "refines boxes by gradient ascent on the predicted IoU", ("iou_head",), test_only=True
    ),
    "soft_nms": Method("Soft-NMS with linear decay", test_only=True),
    "freeze": Method("trains only the IoU head, on the detector in train.init_checkpoint"),
}
# A bundle leaves out the members that do not apply to the detector.
BUNDLES = {
    "iou_net": Method("IoU-Net", ("prroi_pool", "iou_nms", "refine")),
    "iou_net_plus": Method("the recommended recipe", ("edge_head", "vote")),
    "libra": Method("Libra R-CNN", ("iou_balanced", "bfp", "balanced_l1")),
    "pisa": Method("PISA", ("isr_p", "isr_n", "carl")),
}
# The methods that add to a trained detector without being part of it.
ATTACHED = ("iou_head", "edge_head", "freeze")
MAX_STAGES = 8


def parse(methods: str | Iterable[str]) -> dict[str, int | None]:
    """ "cascade:4,libra" -> {"cascade": 4, "libra": None}."""
    words = methods.split(",") if isinstance(methods, str) else methods
    parsed: dict[str, int | None] = {}
    for word in filter(None, map(str.strip, words)):
        name, colon, count = word.partition(":")
        if name not in METHODS | BUNDLES:
            hint = nearest(name, METHODS | BUNDLES)
            raise UserError(f"unknown method {name!r}.{hint} --list-methods shows them all.")
        if colon and (name != "cascade" or count not in map(str, range(1, MAX_STAGES + 1))):
            raise UserError(f"{word!r}: only cascade takes a number, from 1 to {MAX_STAGES}")
        stages = int(count) if colon else None
        if parsed.setdefault(name, stages) != stages:
            raise UserError("cascade is given twice, with different numbers of stages")
    return parsed


def expand(names: Iterable[str], *, two_stage: bool, frozen: bool) -> list[str]:
    """The methods that `names` stand for and need, in the order of application."""
    chosen, pending = set(), list(names)
    while pending:
        name = pending.pop()
        if name in BUNDLES:
            members = set(BUNDLES[name].includes)
            # A frozen box head must keep the pooling that it was trained with.
            members -= {"prroi_pool"} if frozen else set()
            pending += [x for x in members if two_stage or not METHODS[x].two_stage_only]
        elif METHODS[name].two_stage_only and not two_stage:
            raise UserError(f"{name} works on the ROI heads of an R-CNN, and RetinaNet has none")
        else:
            chosen.add(name)
            pending += METHODS[name].includes
    return [name for name in METHODS if name in chosen]


def describe() -> str:
    lines = []
    for name, method in (BUNDLES | METHODS).items():
        parts = f" = {' + '.join(method.includes)}" if name in BUNDLES else ""
        limit = " (R-CNN only)" if method.two_stage_only else ""
        lines.append(f"{name:<14}{method.summary}{parts}{limit}")
    return "\n".join(lines)
