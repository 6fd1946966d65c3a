import numpy as np
import pytest
import torch
from omegaconf import OmegaConf

from iou_d2.config import build, load_config
from iou_d2.planning import Hardware, apply_plan, make_plan, measure
from tests.support import runs
from tests.support.annotations import dataset_of


def planned(dataset, *overrides, device="cpu"):
    cfg = load_config("auto.py", "", overrides)
    plan = make_plan(cfg, measure(dataset), Hardware(torch.device(device)))
    apply_plan(cfg, plan)
    return cfg, "\n".join(choice.reason for choice in plan)


def squares(*sides):
    return [(0, 0, 0, side, side) for side in sides]


@pytest.mark.parametrize(("count", "steps"), [(60, 900), (10, 400), (5000, 1700)])
def test_the_length_is_sixty_epochs_within_bounds(count, steps):
    assert planned(dataset_of(squares(50), count))[0].train.max_iter == steps


@pytest.mark.parametrize(
    ("object_sides", "image_side"),
    [
        ([50], 1000),
        ([10], 20_000),
        ([990], 1000),
        ([10, 10, 10, 300, 19_000], 20_000),
        ([30, 30, 900], 1000),
        ([14, 120], 128),
    ],
)
def test_every_object_is_looked_for_at_a_size_that_a_mosaic_shows(object_sides, image_side):
    cfg, _ = planned(dataset_of(squares(*object_sides), 8, image_side))
    scales, mosaic = build(cfg, "train.scales"), cfg.dataloader.train.mapper.mosaic.size
    for side in object_sides:
        assert 14 <= side * scales.factor_for(side, image_side, image_side) <= 1.15 * mosaic
    assert (len(scales.levels) > 1) == (max(object_sides) > 25 * min(object_sides))


@pytest.mark.parametrize("same_pixels", [True, False])
def test_crops_of_one_survey_keep_their_pixel_size(same_pixels):
    data = dataset_of(squares(20), 40)
    for record, side in zip(data.records, np.geomspace(300, 3000, 40).astype(int), strict=True):
        size = 20 if same_pixels else side / 50
        box = record["annotations"][0] | {"bbox": [0, 0, size, size]}
        record.update(width=int(side), height=int(side), annotations=[box])
    scales = build(planned(data)[0], "train.scales")
    assert (scales.factors(300, 300) == scales.factors(3000, 3000)) == same_pixels


def test_planning_changes_nothing_and_keeps_what_was_typed():
    typed = ["train.max_iter=7", "dataloader.train.total_batch_size=3", "train.image_size=96"]
    cfg = load_config("auto.py", "", typed)
    before = OmegaConf.to_container(cfg)
    plan = make_plan(cfg, measure(dataset_of(squares(9))), Hardware(torch.device("cuda")))
    assert OmegaConf.to_container(cfg) == before
    apply_plan(cfg, plan)
    assert (cfg.train.max_iter, cfg.dataloader.train.total_batch_size) == (7, 3)
    assert (cfg.train.scales.size, cfg.dataloader.train.mapper.mosaic.size) == (96, 640)


@pytest.mark.parametrize(
    ("config", "gpus", "batch"),
    [("auto.py", 1, 16), ("auto.py", 3, 48), ("box_refiner.py", 6, 12), ("box_refiner.py", 8, 8)],
)
def test_any_number_of_gpus_gets_equal_shares_and_workers(config, gpus, batch):
    cfg, data = load_config(config), measure(dataset_of(squares(50), 4000))
    apply_plan(cfg, make_plan(cfg, data, Hardware(torch.device("cuda"), gpus, cores=6)))
    assert (cfg.dataloader.train.total_batch_size, cfg.dataloader.train.num_workers) == (batch, 5)
    if config == "auto.py":
        assert cfg.train.max_iter * batch == 60 * 4000


def test_the_heads_have_room_for_a_crowded_mosaics_objects():
    def positives(count):
        heads = planned(dataset_of(squares(*[50] * count)))[0].model.roi_heads
        return heads.batch_size_per_image * heads.positive_fraction

    assert positives(10) < 40 < 100 < positives(100)


def test_without_a_mosaic_training_and_test_see_whole_images_of_a_bounded_size():
    cfg, _ = planned(dataset_of(squares(10), 8, 20_000), "dataloader.train.mapper.mosaic=None")
    assert cfg.train.scales is None
    assert cfg.dataloader.test.mapper.augmentations[0].short_edge_length == 640


def test_the_plan_is_printed_and_saved(train, tmp_path, capsys):
    assert train(tmp_path, "train.epochs=0.25") == 0
    plan, printed = runs.read(tmp_path / "plan.json"), capsys.readouterr().out.splitlines()
    assert all(choice["reason"] in printed for choice in plan)
    assert plan[-1]["settings"]["train.max_iter"] == 0.25 * 64 / 4
