import numpy as np
import pytest

from iou_d2 import Refiner
from iou_d2.cli.main import main
from iou_d2.commands.own_models import OwnModels
from tests.support import oracles, runs
from tests.support.annotations import corners
from tests.support.models import ZOOM_SETTINGS
from tests.support.pages import NAME, Page


@pytest.fixture
def truth(shapes):
    content = runs.read(shapes / "train.json")
    for x in content["annotations"]:
        del x["segmentation"]
    return content


def tighten(content, shapes, folder, *arguments):
    given = runs.write(folder / "a.json", content)
    command = ["tighten", given, "--image-root", shapes, "--output", folder / "out", *arguments]
    assert main(list(map(str, command))) == 0
    assert runs.read(given) == content
    return runs.read(folder / "out/tightened/a.json")


def loosened(content, noise):
    rng, annotations = np.random.default_rng(0), []
    for x in content["annotations"]:
        corner, size = np.reshape(x["bbox"], (2, 2))
        centre = corner + size * (0.5 + rng.uniform(-noise, noise, 2))
        size = size * (1 + rng.uniform(-noise, noise, 2))
        annotations.append(x | {"bbox": [*(centre - size / 2).tolist(), *size.tolist()]})
    return content | {"annotations": annotations}


def mean_iou(ours, theirs):
    pairs = zip(ours["annotations"], theirs["annotations"], strict=True)
    return np.mean([oracles.iou(corners(a["bbox"]), corners(b["bbox"])) for a, b in pairs])


def test_loose_labels_alone_teach_where_the_edges_are(truth, shapes, tmp_path):
    truth["categories"][0]["name"] = NAME
    loose, settings = loosened(truth, 0.2), [*ZOOM_SETTINGS, "train.max_iter=80", "--anyway"]
    tight = tighten(loose, shapes, tmp_path, *settings)
    assert mean_iou(tight, truth) > mean_iou(loose, truth) + 0.08
    rows = {row["id"]: row for row in runs.read(tmp_path / "out/tighten.json")}
    for old, new in zip(loose["annotations"], tight["annotations"], strict=True):
        assert rows[old["id"]]["bbox"] == new["bbox"]
        assert new["area"] == pytest.approx(new["bbox"][2] * new["bbox"][3], abs=0.01)
    page = Page(tmp_path / "out/tighten.html")
    assert len(page.sources) == 60
    assert any(NAME in text for text in page.text)
    assert not page.tags & {"b", "script"}


@pytest.fixture
def taught(refiner_run, monkeypatch):
    """The data of each training, which a refiner that is already trained stands in for."""
    refiner, datasets = Refiner(refiner_run, overrides=["train.masks=False"]), []
    monkeypatch.setattr(
        OwnModels, "trained_on", lambda _, data, *__, **___: datasets.append(data) or refiner
    )
    return datasets


@pytest.mark.parametrize(("noise", "rounds"), [(0, 1), (0.2, 3)])
def test_only_loose_labels_move(truth, shapes, tmp_path, taught, noise, rounds):
    given = loosened(truth, noise)
    assert (tighten(given, shapes, tmp_path) == given) == (noise == 0)
    assert len(taught) == rounds


def test_clean_labels_have_the_last_word(truth, shapes, tmp_path, taught):
    tighten(loosened(truth, 0.2), shapes, tmp_path, "--clean", shapes / "val.json")
    assert [len(data) for data in taught] == [64, 64, 64, 8]
