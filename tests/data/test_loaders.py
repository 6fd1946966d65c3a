import shutil
import threading
from itertools import islice

import numpy as np
import pytest

from iou_d2.data import Mosaic, loaders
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


def test_mosaics_take_turns_among_many_backgrounds_and_reuse_a_huge_image():
    def record(k, side, objects):
        return {"id": k, "height": side, "width": side, "annotations": objects}

    class Mapper:
        mosaic = Mosaic()
        __call__ = staticmethod(dict)

    def drawn(records, count):
        loader = loaders.TrainLoader(dataset=records, mapper=Mapper(), total_batch_size=1)
        return [batch[0] for batch in islice(loader, count)]

    one = [{"category_id": 0}]
    samples = drawn([record(k, 99, one if k < 30 else []) for k in range(330)], 4100)
    assert 0.2 < np.mean([not sample["annotations"] for sample in samples]) < 0.3
    assert len({sample["id"] for sample in samples}) > 300

    samples = drawn([record(k, 20_000, one) for k in range(9)], 200)
    assert np.count_nonzero(np.diff([sample["id"] for sample in samples])) < 10
    assert all(len({other["id"] for other in sample["companions"]}) <= 2 for sample in samples)


def test_workers_end_with_a_process_that_never_closed_its_loader():
    script = (
        "from iou_d2.data import TrainLoader\n"
        "loader = TrainLoader(dataset=[{'width': 1, 'height': 1}], mapper=dict,\n"
        "                     total_batch_size=1, num_workers=1)\n"
        "next(kept := iter(loader))\n"
    )
    process = runs.start("-c", script)
    assert (process.communicate(timeout=120)[0], process.returncode) == ("", 0)


def test_only_images_of_one_size_share_a_test_batch():
    records = [{"id": k, "height": 9, "width": width} for k, width in enumerate([5, 5, 5, 7, 5])]
    loader = loaders.TestLoader(dataset=records, mapper=dict, batch_size=2)
    assert [[item["id"] for item in batch] for batch in loader] == [[0, 1], [2], [3], [4]]
