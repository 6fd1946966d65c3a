import cv2
import pytest
from detectron2.config import CfgNode, LazyConfig, get_cfg
from detectron2.engine import DefaultPredictor, DefaultTrainer
from torch.testing import assert_close

import iou_d2
from iou_d2.cli.main import main
from iou_d2.config import load_config
from iou_d2.config.saving import as_saved
from iou_d2.errors import UserError
from tests.support import runs
from tests.support.yacs_configs import tutorial_config

NAMES = ["ellipse", "rectangle", "triangle"]


def test_the_tutorials_route(yacs_options, shapes, tmp_path):
    cfg, seen = tutorial_config(yacs_options, run := tmp_path / "run"), []
    iou_d2.add_methods(cfg, "pisa,bfp,iou_net_plus")

    class Trainer(DefaultTrainer):
        def after_step(self):
            seen.append(set(self.storage.latest()))
            super().after_step()

    run.mkdir()
    Trainer(cfg).train()
    assert {"loss_carl", "loss_iou", "loss_edges"} <= seen[0]
    cfg.MODEL.WEIGHTS = str(run / "model_final.pth")
    image = cv2.imread(str(shapes / "val_0001.png"))
    wanted = DefaultPredictor(cfg)(image)["instances"]
    assert len(wanted.pred_ious) > 0

    (run / "config.yaml").write_text(cfg.dump())
    again = get_cfg()
    iou_d2.add_methods(again)
    again.merge_from_file(str(run / "config.yaml"))
    assert_close(DefaultPredictor(again)(image)["instances"].scores, wanted.scores)
    ours = iou_d2.Predictor(run, classes=NAMES)(image)["instances"]
    assert_close(ours.pred_ious, wanted.pred_ious, rtol=0, atol=1e-3)

    told = ["--classes", ",".join(NAMES), "--set", "dataloader.train.dataset.names=gone"]
    assert (
        main(
            [
                "predict",
                str(run),
                str(shapes / "val_0001.png"),
                "--output",
                str(tmp_path / "p"),
                *told,
            ]
        )
        == 0
    )
    assert (
        main(
            [
                "refine",
                str(run),
                str(shapes / "val.json"),
                "--output",
                str(tmp_path / "r.json"),
                *told,
            ]
        )
        == 0
    )
    assert main(["report", str(run), *told]) == 0
    with pytest.raises(UserError, match="does not name its classes"):
        iou_d2.Predictor(run, overrides=told[-1:])


def test_methods_must_come_after_the_file_that_would_undo_them():
    with pytest.raises(UserError, match="after merge_from_file"):
        iou_d2.add_methods(get_cfg(), "pisa")


def test_freeze_brings_its_schedule_wherever_it_is_applied(yacs_options, tmp_path):
    base = "faster_rcnn_R_50_FPN_1x.py"
    (tmp_path / "mine.py").write_text(
        "from iou_d2 import add_methods, model_zoo\n"
        f"_cfg = model_zoo.get_config({base!r})\n"
        "model, train = _cfg.model, _cfg.train\n"
        "optimizer, lr_multiplier = _cfg.optimizer, _cfg.lr_multiplier\n"
        "add_methods(model, 'iou_net,freeze')\n"
    )
    whole = LazyConfig.load(str(runs.ROOT / "configs" / base))
    iou_d2.add_methods(whole, "iou_net,freeze")
    for cfg in (
        whole,
        load_config(base, "iou_net,freeze"),
        LazyConfig.load(str(tmp_path / "mine.py")),
    ):
        assert (cfg.train.max_iter, cfg.optimizer.lr, cfg.lr_multiplier.warmup_iters) == (
            1500,
            7e-4,
            50,
        )
    yacs = tutorial_config(yacs_options, tmp_path)
    iou_d2.add_methods(yacs, "iou_net,freeze")
    assert isinstance(yacs, CfgNode)
    assert yacs.SOLVER.MAX_ITER == 1500


def test_zoom_added_through_a_helper_is_the_same_as_in_the_file(tmp_path, monkeypatch):
    (tmp_path / "helper.py").write_text(
        "import iou_d2\ndef add_methods(*words):\n    iou_d2.add_methods(*words)\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    base = "small/faster_rcnn_R_18_FPN.py"
    wanted = load_config(base, "zoom")
    assert wanted.dataloader.train.mapper.keep_original
    for module in ("iou_d2", "helper"):
        (tmp_path / "mine.py").write_text(
            f"from {module} import add_methods\n"
            "from omegaconf import OmegaConf\n"
            "from iou_d2.model_zoo import get_config\n"
            f"_tree = OmegaConf.to_container(get_config({base!r}))\n"
            "globals().update({key: OmegaConf.create(value, flags={'allow_objects': True})\n"
            "                  for key, value in _tree.items()})\n"
            "add_methods(model, 'zoom')\n"
        )
        assert as_saved(load_config(tmp_path / "mine.py")) == as_saved(wanted)
