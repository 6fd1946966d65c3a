"""What several test modules share."""

import iou_d2  # noqa: F401  # Detectron2 cannot be imported before it.
