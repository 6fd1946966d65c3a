"""Timings beside the peers. Run `python -m benchmarks --help`."""

import iou_d2  # noqa: F401  # Detectron2 cannot be imported before it.
