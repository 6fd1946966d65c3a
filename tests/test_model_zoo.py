import subprocess
import sys
import textwrap
from pathlib import Path

from detectron2.config import LazyConfig, instantiate

from tests.support import runs


def test_our_configs_are_plain_lazy_configs(shapes, tmp_path):
    """The steps of Detectron2's lazyconfig_train_net.py, which its package does not include."""
    from detectron2.engine import SimpleTrainer, hooks
    from detectron2.evaluation import inference_on_dataset

    cfg = LazyConfig.load(str(runs.ROOT / "configs/small/faster_rcnn_R_18_FPN_scratch.py"))
    sizes = [
        "dataloader.train.mapper.augmentations.0.short_edge_length=[64]",
        "dataloader.test.mapper.augmentations.0.short_edge_length=64",
    ]
    LazyConfig.apply_overrides(
        cfg, [f"data.path={shapes}", "model.roi_heads.num_classes=3", "train.max_iter=2", *sizes]
    )
    assert not cfg.train.amp.enabled
    cfg.optimizer.params.model = model = instantiate(cfg.model)
    trainer = SimpleTrainer(model, instantiate(cfg.dataloader.train), instantiate(cfg.optimizer))
    trainer.register_hooks([hooks.LRScheduler(scheduler=instantiate(cfg.lr_multiplier))])
    trainer.train(0, cfg.train.max_iter)
    scores = inference_on_dataset(
        model, instantiate(cfg.dataloader.test), instantiate(cfg.dataloader.evaluator)
    )
    assert {"AP", "AP90", "AP-triangle"} <= scores["bbox"].keys()


def test_building_a_model_changes_nothing_in_the_process():
    script = """
        import ctypes, cv2, torch
        loads, level = [], cv2.utils.logging.getLogLevel()
        import iou_d2.modeling
        original = ctypes.CDLL
        ctypes.CDLL = lambda name, *rest: loads.append(name) or original(name, *rest)
        from detectron2.config import instantiate
        from iou_d2.model_zoo import get_config
        model = instantiate(get_config("small/faster_rcnn_R_18_FPN.py").model)
        assert None not in loads and cv2.utils.logging.getLogLevel() == level
        assert all(x.is_contiguous() for x in model.parameters())
        assert not [x for x in model.modules() if "acceleration" in type(x).__module__]
    """
    subprocess.run([sys.executable, "-c", textwrap.dedent(script)], check=True, cwd=Path(runs.ROOT))
