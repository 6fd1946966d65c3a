import csv
import io

import numpy as np
import pycocotools.mask as rle
import pytest

from iou_d2.commands.predict.measurements import as_csv
from tests.support import runs
from tests.support.commands import predict


def test_the_table_and_the_polygons_are_of_the_results_masks(zoom_run, shapes, tmp_path):
    options = ["--pixel-size", 0.5, "--unit", "µm", "--yolo", "--pictures", "--score-thresh", 0.3]
    assert predict(zoom_run, shapes / "val_0001.png", tmp_path, *options) == 0
    rows = csv.DictReader(io.StringIO((tmp_path / "measurements.csv").read_text("utf-8-sig")))
    lines = (tmp_path / "labels/val_0001.txt").read_text().splitlines()
    assert lines
    for row, line, result in zip(rows, lines, runs.results(tmp_path), strict=True):
        ys, xs = rle.decode(result["segmentation"]).nonzero()
        assert (row["class"], row["unit"]) == (result["category_name"], "µm")
        assert [float(row[key]) for key in ("area", "centre_x", "centre_y")] == pytest.approx(
            [len(xs) / 4, (xs.mean() + 0.5) / 2, (ys.mean() + 0.5) / 2], rel=1e-4
        )
        polygon = rle.frPyObjects([(64 * np.float64(line.split()[1:-1])).tolist()], 64, 64)
        assert rle.iou(polygon, [result["segmentation"]], [0]) > 0.9


@pytest.mark.parametrize(
    ("options", "message"),
    [(["--measure"], "needs a run with masks"), (["--unit", "mm"], "need each other")],
)
def test_what_cannot_be_measured_is_refused(base_run, shapes, tmp_path, capsys, options, message):
    assert predict(base_run, shapes / "val_0001.png", tmp_path, *options) == 1
    assert message in capsys.readouterr().err


def test_names_stay_text_in_a_spreadsheet():
    risky, plain = ["=1+1", " @SUM(A1)", "-2", "007", "1/2", "1e5"], ["cat", 'a,"b"\nc', "1.png"]
    (row,) = csv.reader(io.StringIO(as_csv([[*risky, *plain, -2.5]]).decode("utf-8-sig")))
    assert row == [*(f"'{name}" for name in risky), *plain, "-2.5"]
