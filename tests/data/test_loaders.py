import shutil
import threading

import pytest

from iou_d2.data import loaders
from iou_d2.data.formats.coco import read_coco
from iou_d2.errors import UserError
from tests.support import runs

# Odd images


def test_one_damaged_image_costs_only_itself(train, shapes, tmp_path, capsys):
    shutil.copytree(shapes, data := tmp_path / "data")
    whole = (data / "val_0003.png").read_bytes()
    (data / "val_0003.png").write_bytes(whole[:200] + bytes(99) + whole[299:])
    assert (
        train(
            tmp_path / "run",
            f"data.train_json={data / 'val.json'}",
            f"data.val_json={data / 'val.json'}",
        )
        == 1
    )
    assert "val_0003.png" in capsys.readouterr().err
    assert len({x["image_id"] for x in runs.results(tmp_path / "run")}) == 7
    (data / "val_0003.png").write_bytes(whole[:999])
    with pytest.raises(UserError, match=r"val_0003\.png"):
        read_coco(data / "val.json", data)


@pytest.mark.parametrize(("size", "ahead"), [(2**10, 9), (2**26, 2), (2**30, 1)])
def test_reading_ahead_is_bounded_in_bytes(size, ahead):
    asked, lock = [], threading.Lock()

    def read(item):
        with lock:
            asked.append(item)

    items = loaders.prefetched(read, range(30), lambda _: size)
    next(items)
    items.close()
    assert len(asked) == ahead
