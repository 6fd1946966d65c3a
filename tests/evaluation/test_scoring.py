import numpy as np
import pycocotools.mask as rle
import pytest

from iou_d2.data.formats.coco import read_coco
from iou_d2.evaluation.scoring import score
from tests.support import runs


@pytest.mark.parametrize("task", ["bbox", "segm", "keypoints"])
def test_scores_equal_pycocotools(shapes, tmp_path, task):
    content, rng, detections = runs.read(shapes / "train.json"), np.random.default_rng(0), []
    content["images"].reverse()
    for x in content["annotations"]:
        points = np.column_stack(
            [rng.uniform(0, 64, (17, 2)), rng.integers(3, size=17) * (rng.random() > 0.1)]
        )
        x.update(
            keypoints=points.flatten().tolist(), num_keypoints=int(points[:, 2].astype(bool).sum())
        )
        x.update(iscrowd=int(rng.random() < 0.1), area=x["area"] * rng.choice([1, 10, 100]).item())
        for _ in range(rng.integers(4)):
            outline = np.add(x["segmentation"], rng.normal(0, 1))
            mask = rle.frPyObjects(outline.tolist(), 64, 64)[0]
            shape = {
                "bbox": np.add(x["bbox"], rng.normal(0, 1, 4)).tolist(),
                "segm": mask | {"counts": mask["counts"].decode()},
                "keypoints": (points + rng.normal(0, 2, points.shape)).flatten().tolist(),
            }[task]
            found = {"segmentation" if task == "segm" else task: shape}
            found |= {"bbox": x["bbox"]} if task == "keypoints" else {}
            # Few distinct scores, so that ties are broken alike too.
            detections.append(
                {
                    "image_id": x["image_id"],
                    "category_id": x["category_id"],
                    "score": int(rng.integers(5)),
                    **found,
                }
            )
    reference = runs.pycocotools_scores(runs.write(tmp_path / "a.json", content), detections, task)
    dataset = read_coco(tmp_path / "a.json", shapes)
    results = [
        [
            x | {"category_id": x["category_id"] - 1}
            for x in detections
            if x["image_id"] == record["image_id"]
        ]
        for record in dataset.records
    ]
    summary = score(dataset, results, task).summary()
    names = ["AP", "AP50", "AP75", *["APs"] * (task != "keypoints"), "APm", "APl"]
    assert [summary[name] / 100 for name in names] == pytest.approx(
        reference.stats[: len(names)], abs=1e-12
    )
    assert 5 < summary["AP"] < 95


def test_no_detections_score_zero(shapes):
    dataset = read_coco(shapes / "val.json", shapes)
    assert score(dataset, [[]] * len(dataset.records)).summary() == dict.fromkeys(
        ["AP", "AP50", "AP75", "AP90", "APs"], 0
    )
