import math

import cv2
import numpy as np
import pytest

from iou_d2.masks import Patch
from iou_d2.masks.outlines import as_one_polygon, measure, polygons

SIZE = (200, 220)
Y, X = np.indices(SIZE) + 0.5


def turned(degrees):
    """Each pixel's place along and across an axis through (110, 100)."""
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    return (X - 110) * cos + (Y - 100) * sin, (Y - 100) * cos - (X - 110) * sin


def ring(outer, inner=0):
    distance = np.hypot(*turned(0))
    return (distance < outer) & (distance >= inner)


@pytest.mark.parametrize("degrees", [0, 17, 45, 80])
def test_a_rectangle_at_any_angle(degrees):
    along, across = turned(degrees)
    shape = measure(Patch(5, 7, (abs(along) < 60) & (abs(across) < 20)))
    assert shape[:2] == pytest.approx((4800, 320), rel=0.02)
    assert shape[2:4] == pytest.approx((120, 40), abs=1.3 if degrees else 0)
    assert shape[4:] == pytest.approx((115, 107), abs=0.05)


@pytest.mark.parametrize(("outer", "inner"), [(15, 0), (80, 0), (80, 50)])
def test_a_disc_and_a_ring(outer, inner):
    shape = measure(Patch(0, 0, ring(outer, inner)))
    wanted = math.pi * (outer**2 - inner**2), 2 * math.pi * (outer + inner)
    assert shape[:2] == pytest.approx(wanted, rel=0.02)
    assert shape[2:4] == pytest.approx((2 * outer, 2 * outer), abs=1)


@pytest.mark.parametrize(
    "mask",
    [
        ring(80, 50) | ring(20),
        ring(30) | ((X > 190) & (Y > 150)),
        (abs(Y - 50.5) < 1) & (X > 20),
        (abs(Y - 50.5) < 1) & (abs(X - 9.5) < 1),
    ],
    ids=["an island in a hole", "two parts", "a line", "a pixel"],
)
def test_polygons_keep_holes_parts_and_thin_lines(mask):
    patch = Patch(0, 0, mask)
    parts = polygons(patch)
    assert len(parts) == cv2.connectedComponents(mask.astype(np.uint8))[0] - 1
    for shape in (parts, [as_one_polygon(parts).ravel().tolist()]):
        assert Patch.of(shape, SIZE).iou(patch) > 0.985
