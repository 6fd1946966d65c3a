"""Our parts in a user's own Detectron2 scripts, and the user's own parts in our commands."""

import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import cv2
import pytest
import runs
import torch
from detectron2 import modeling as d2
from detectron2.config import CfgNode, LazyConfig, get_cfg, instantiate
from detectron2.config import LazyCall as L
from detectron2.data.datasets import register_coco_instances
from detectron2.engine import DefaultPredictor, DefaultTrainer
from detectron2.layers import ShapeSpec
from detectron2.modeling.roi_heads import FastRCNNOutputLayers
from detectron2.solver import build_lr_scheduler
from models import detections_of, losses_of, make_batch, shrink_zoom, tiny_config, tiny_model
from test_methods import EVERYTHING, check_inference, check_training_step
from test_stock_models import ZOO
from torch import nn
from torch.testing import assert_close

import iou_d2
from iou_d2 import modeling as m
from iou_d2.cli.main import main
from iou_d2.config import build, fitting, load_config
from iou_d2.errors import UserError
from iou_d2.lazy import without_downloads
from iou_d2.methods import METHODS

NAMES = ["ellipse", "rectangle", "triangle"]
FASTER = ZOO / "COCO-Detection/faster_rcnn_R_50_FPN_1x.yaml"


@d2.BACKBONE_REGISTRY.register()
class Ladder(d2.Backbone):
    """Neither a ResNet nor an FPN, and with names of its own."""

    def __init__(self, cfg=None, input_shape=None):
        super().__init__()
        self.steps = nn.ModuleList(
            nn.Conv2d(16 if k else 3, 16, 3, 2 if k else 4, 1) for k in range(3)
        )

    def forward(self, x):
        return {f"rung{k}": (x := step(x).tanh()) for k, step in enumerate(self.steps)}

    def output_shape(self):
        return {f"rung{k}": ShapeSpec(channels=16, stride=4 << k) for k in range(3)}


@d2.ROI_BOX_HEAD_REGISTRY.register()
class MeanHead(nn.Linear):
    output_shape = ShapeSpec(channels=8)

    def __init__(self, cfg, input_shape):
        super().__init__(input_shape.channels, 8)

    def forward(self, x):
        return super().forward(x.mean((2, 3)))


@pytest.fixture(scope="module")
def yacs_options(shapes):
    for split in ("train", "val"):
        register_coco_instances(f"tutorial_{split}", {}, str(shapes / f"{split}.json"), str(shapes))
    levels = ["rung0", "rung1", "rung2"]
    return {
        "DATASETS.TRAIN": ("tutorial_train",),
        "DATASETS.TEST": ("tutorial_val",),
        "DATALOADER.NUM_WORKERS": 0,
        "INPUT.MIN_SIZE_TRAIN": (64,),
        "INPUT.MIN_SIZE_TEST": 64,
        "MODEL.DEVICE": "cpu",
        "MODEL.WEIGHTS": "",
        "MODEL.BACKBONE.NAME": "Ladder",
        "MODEL.RPN.IN_FEATURES": levels,
        "MODEL.RPN.POST_NMS_TOPK_TEST": 20,
        "MODEL.ANCHOR_GENERATOR.SIZES": [[12], [24], [48]],
        "MODEL.ROI_HEADS.IN_FEATURES": levels,
        "MODEL.ROI_HEADS.NUM_CLASSES": 3,
        "MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE": 16,
        "MODEL.ROI_BOX_HEAD.NAME": "MeanHead",
        "SOLVER.IMS_PER_BATCH": 2,
        "SOLVER.MAX_ITER": 3,
        "SOLVER.STEPS": (),
    }


def tutorial_config(options, folder):
    cfg = get_cfg()
    cfg.merge_from_file(str(FASTER))
    cfg.merge_from_list([x for pair in options.items() for x in pair] + ["OUTPUT_DIR", str(folder)])
    return cfg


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


def test_the_zoos_command(yacs_options, tmp_path):
    pairs = [str(x) for pair in yacs_options.items() for x in pair]
    command = ["train", "--config-file", str(FASTER), *pairs]
    assert (
        main(
            [
                *command,
                "OUTPUT_DIR",
                str(tmp_path / "a"),
                "DATALOADER.SAMPLER_TRAIN",
                "RepeatFactorTrainingSampler",
            ]
        )
        == 0
    )
    weights = ["MODEL.WEIGHTS", str(tmp_path / "a/model_final.pth")]
    for name, most in (("b", 100), ("c", 2)):
        more = ["TEST.DETECTIONS_PER_IMAGE", str(most), "OUTPUT_DIR", str(tmp_path / name)]
        assert main([*command, "--eval-only", *weights, *more]) == 0
    assert runs.results(tmp_path / "b") == runs.results(tmp_path / "a")
    assert len(runs.results(tmp_path / "c")) == 2 * 8 < len(runs.results(tmp_path / "b"))


@pytest.mark.parametrize(
    "solver",
    [
        {"MAX_ITER": 30},  # shorter than the warm-up
        {"MAX_ITER": 40, "STEPS": (10, 25, 90), "WARMUP_ITERS": 15, "WARMUP_METHOD": "constant"},
        {"MAX_ITER": 40, "LR_SCHEDULER_NAME": "WarmupCosineLR", "WARMUP_ITERS": 9},
        {"MAX_ITER": 10, "STEPS": (6,), "WARMUP_ITERS": 2, "REFERENCE_WORLD_SIZE": 2},
    ],
)
def test_a_yacs_schedule_gives_detectron2s_rates(yacs_options, tmp_path, solver):
    options = yacs_options | {f"SOLVER.{key}": value for key, value in solver.items()}
    stock = DefaultTrainer.auto_scale_workers(tutorial_config(options, tmp_path), 1)
    optimizer, wanted = torch.optim.SGD([torch.zeros(1)], stock.SOLVER.BASE_LR), []
    scheduler = build_lr_scheduler(stock, optimizer)
    for _ in range(stock.SOLVER.MAX_ITER):
        wanted.append(optimizer.param_groups[0]["lr"])
        optimizer.step(), scheduler.step()
    pairs = [str(x) for pair in options.items() for x in pair]
    assert (
        main(
            [
                "train",
                "--config-file",
                str(FASTER),
                *pairs,
                f"train.output_dir={tmp_path}",
                "train.log_period=1",
            ]
        )
        == 0
    )
    assert [x["lr"] for x in runs.history(tmp_path) if "lr" in x] == pytest.approx(wanted)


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


USERS_CONFIG = """
    import torch
    from detectron2.config import LazyCall as L
    from detectron2.data import DatasetCatalog, DatasetMapper, MetadataCatalog
    from detectron2.data import build_detection_train_loader
    from detectron2.data.datasets import load_coco_json, register_coco_instances
    from detectron2.engine import HookBase
    from detectron2.evaluation import DatasetEvaluator
    from detectron2.modeling.roi_heads import FastRCNNOutputLayers
    from detectron2.utils.events import EventWriter
    from beside import Doubling
    from models import tiny_config

    register_coco_instances("relative_val", {}, "data/val.json", "data")
    name = "relative_train"
    DatasetCatalog.register(name, lambda: load_coco_json("data/train.json", "data", name))

    class Halved(FastRCNNOutputLayers):
        def predict_probs(self, *arguments):
            return [x / 2 for x in super().predict_probs(*arguments)]

    class Tagging(DatasetMapper):
        def __call__(self, record):
            return super().__call__(record) | {"tag": 7}

    class Tags(DatasetEvaluator):
        total = 0
        def process(self, inputs, outputs):
            self.total += inputs[0]["tag"]
        def evaluate(self):
            return {"mine": {"tags": self.total}}

    class Counter(HookBase):
        def after_step(self):
            self.trainer.storage.put_scalar("counted", self.trainer.iter + 1, smoothing_hint=False)

    class Printer(EventWriter):
        def write(self):
            print("my writer")

    _cfg = tiny_config()
    model, dataloader, train, optimizer = _cfg.model, _cfg.dataloader, _cfg.train, _cfg.optimizer
    model.roi_heads.box_predictor._target_ = Halved
    model.roi_heads.box_head._target_ = Doubling
    dataloader.train._target_ = build_detection_train_loader
    del dataloader.train["seed"]
    dataloader.train.dataset.names, dataloader.test.dataset.names = "relative_train", "relative_val"
    dataloader.test.mapper._target_ = Tagging
    dataloader.evaluator = L(Tags)()
    train.update(init_checkpoint="", max_iter=2, image_size=64, hooks=[L(Counter)(), L(Printer)()])
"""


@pytest.fixture
def project(shapes, tmp_path, monkeypatch):
    """A user's folder, as the working one."""
    shutil.copytree(shapes, tmp_path / "data")
    (tmp_path / "beside.py").write_text(
        "from detectron2.modeling.roi_heads import FastRCNNConvFCHead\n"
        "class Doubling(FastRCNNConvFCHead):\n"
        "    def forward(self, x): return 2 * super().forward(x)\n"
    )
    config = textwrap.dedent(USERS_CONFIG).replace("relative_", f"{tmp_path.name}_")
    (tmp_path / "mine.py").write_text(config)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "beside", raising=False)
    return tmp_path


def test_a_users_objects_are_used_and_open_again_elsewhere(project, capsys):
    load_config("mine.py")  # loading a file twice registers its data sets twice
    assert main(["train", "--config-file", "mine.py", "train.output_dir=run"]) == 0
    assert "my writer" in capsys.readouterr().out
    last = runs.history(project / "run")[-1]
    assert (last["counted"], last["mine/tags"]) == (2, 7 * 8)

    (project / "mine.py").unlink()
    script = f"""
        import cv2, iou_d2
        from iou_d2.cli.main import main
        run = {str(project / "run")!r}
        image = cv2.imread(run + "/../data/val_0001.png")
        scores = iou_d2.Predictor(run)(image)["instances"].scores
        assert 0.05 < scores.max() <= 0.5
        config = run + "/config.yaml"
        assert main(["train", "--config-file", config, "--resume", "train.max_iter=3"]) == 0
    """
    process = runs.start("-c", textwrap.dedent(script))
    assert process.wait() == 0, process.stdout.read()
    assert runs.history(project / "run")[-1]["mine/tags"] == 7 * 8


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train.max_itr = 3", "nothing reads the key train.max_itr. Did you mean train.max_iter?"),
        ("data = {'train_jsn': 'a.json'}", "nothing reads the key data.train_jsn"),
        (
            "import threading; train.hooks = [L(Counter)(lock=threading.Lock())]",
            "train.hooks.0.lock",
        ),
        ("train.hooks = [L(torch.nn.ReLU)()]", "ReLU, which is no HookBase"),
    ],
)
def test_what_would_be_ignored_or_lost_is_refused(project, capsys, line, message):
    (project / "mine.py").write_text(f"{(project / 'mine.py').read_text()}\n{line}\n")
    assert main(["train", "--config-file", "mine.py", "train.output_dir=run"]) == 1
    assert message in capsys.readouterr().err
    assert not (project / "run/config.yaml").exists()


def test_parts_replaced_after_construction_are_used():
    model, batch = tiny_model(methods="iou_head"), make_batch()
    heads = model.roi_heads
    transform = heads.box_predictor.box2box_transform
    heads.box_predictor = FastRCNNOutputLayers(
        32, box2box_transform=transform, num_classes=3, test_topk_per_image=2
    )
    check_training_step(model, batch)
    assert [len(x) for x in detections_of(model, batch)] == [2, 2]


class OwnLosses(FastRCNNOutputLayers):
    def losses(self, predictions, proposals):
        return super().losses(predictions, proposals) | {
            "loss_mine": predictions[0].square().mean()
        }


class OwnInference(FastRCNNOutputLayers):
    def inference(self, predictions, proposals):
        found, rows = super().inference(predictions, proposals)
        return [x[:1] for x in found], rows


class OwnMasks(d2.StandardROIHeads):
    def _forward_mask(self, features, instances):
        return {"loss_mine": features["p2"].square().mean()} if self.training else instances


class OwnBoxes(d2.StandardROIHeads):
    def _forward_box(self, features, proposals):
        return super()._forward_box(features, proposals)


def with_own(part, methods):
    cfg = tiny_config()
    if issubclass(part, FastRCNNOutputLayers):
        cfg.model.roi_heads.box_predictor._target_ = part
    else:
        cfg.model.roi_heads._target_ = part
        del cfg.model.roi_heads["suppression"]
    iou_d2.add_methods(cfg, methods)
    return build(cfg, "model")


def test_a_subclass_keeps_its_own_methods():
    batch = make_batch()
    assert "loss_mine" in losses_of(with_own(OwnLosses, "ohem,iou_net"), batch)
    assert {"loss_mine", "loss_carl", "loss_iou"} <= losses_of(
        with_own(OwnMasks, "pisa,iou_net"), batch
    ).keys()
    assert [len(x.pred_ious) for x in detections_of(with_own(OwnInference, "refine"), batch)] == [
        1,
        1,
    ]
    check_training_step(with_own(OwnBoxes, "bfp"), batch)


@pytest.mark.parametrize(
    ("part", "methods"),
    [(OwnLosses, "carl"), (OwnLosses, "integral"), (OwnInference, "soft_nms"), (OwnBoxes, "pisa")],
)
def test_a_method_that_would_bypass_a_subclass_is_refused(part, methods):
    with pytest.raises(UserError, match=part.__name__):
        with_own(part, methods)


class Pyramid(d2.Backbone):
    """Stands in for `SimpleFeaturePyramid`, which only Detectron2's main branch has."""

    def __init__(self, net, out_channels, in_feature, scale_factors, top_block):
        super().__init__()
        self.net, self.width = net, out_channels
        self.narrow = nn.Conv2d(net.output_shape()[in_feature].channels, out_channels, 1)

    size_divisibility = 64

    def forward(self, x):
        x = self.narrow(self.net(x)["last_feat"])
        return {
            f"p{k}": nn.functional.interpolate(x, scale_factor=2.0 ** (4 - k)) for k in range(2, 7)
        }

    def output_shape(self):
        return {f"p{k}": ShapeSpec(channels=self.width, stride=2**k) for k in range(2, 7)}


@pytest.mark.parametrize("name", ["test_resnet", "test_convnext", "test_vit"])
def test_timm_backbones_take_every_method(name):
    cfg = tiny_config()
    if name == "test_vit":
        cfg.model.backbone = L(getattr(d2, "SimpleFeaturePyramid", Pyramid))(
            net=L(m.TimmBackbone)(name=name, out_features=["last_feat"]),
            in_feature="last_feat",
            out_channels=16,
            scale_factors=[4.0, 2.0, 1.0, 0.5],
            top_block=L(d2.backbone.fpn.LastLevelMaxPool)(),
        )
    else:
        cfg.train.backbone = name
        fitting.apply_shorthands(cfg)
    iou_d2.add_methods(cfg, EVERYTHING["faster_rcnn"])
    shrink_zoom(cfg.model.zoom)
    model = build(cfg, "model", **without_downloads(cfg.model))
    check_training_step(model, make_batch())
    check_inference(model, make_batch())


def test_the_timm_adapter_gives_the_weights_their_own_normalisation():
    import timm

    adapter = m.TimmBackbone(
        name="test_convnext",
        pretrained=False,
        pixel_mean=[10, 20, 30],
        pixel_std=[1, 2, 3],
        input_format="BGR",
    ).eval()
    rgb, seen = 255 * torch.rand(1, 3, 32, 32), []
    adapter.model.register_forward_pre_hook(lambda _, x: seen.append(x[0]))
    adapter(
        (rgb.flip(1) - torch.tensor([10, 20, 30])[:, None, None])
        / torch.tensor([1, 2, 3])[:, None, None]
    )
    settings = timm.get_pretrained_cfg("test_convnext")
    mean, std = (torch.tensor(x)[:, None, None] for x in (settings.mean, settings.std))
    assert_close(seen[0], (rgb / 255 - mean) / std)


@pytest.mark.parametrize("first", [2, 3, 4])
@pytest.mark.parametrize("freeze_at", [0, 1, 2, 3])
def test_timm_stages_are_frozen_whether_or_not_they_are_outputs(first, freeze_at):
    features = [f"res{k}" for k in range(first, 6)]
    adapter = m.TimmBackbone(
        name="test_convnext", pretrained=False, out_features=features, freeze_at=freeze_at
    )
    frozen = {k.split(".")[0] for k, x in adapter.model.named_parameters() if not x.requires_grad}
    assert frozen == {
        x for y in [["stem_0", "stem_1"], ["stages_0"], ["stages_1"]][:freeze_at] for x in y
    }
    strides = {k: 64 // x.shape[2] for k, x in adapter(torch.zeros(1, 3, 64, 64)).items()}
    assert strides == {f"res{k}": 2**k for k in range(first, 6)}


def test_our_roi_heads_alone_in_a_stock_model():
    cfg = tiny_config(methods="cascade,pisa,iou_net")
    cfg.model._target_, cfg.model.proposal_generator._target_ = (
        d2.GeneralizedRCNN,
        d2.proposal_generator.RPN,
    )
    model = instantiate(cfg.model)
    assert "loss_iou" in check_training_step(model, make_batch())
    assert detections_of(model, make_batch())[0].has("pred_ious")


def test_another_package_adds_a_method(monkeypatch, capsys):
    def edit(cfg):
        cfg.model.roi_heads.iou_branch.loss_weight = 3.0
        cfg.optimizer.lr = 0.5

    monkeypatch.setitem(METHODS, "eager", None)
    del METHODS["eager"]
    iou_d2.register_method("eager", "a keener IoU head", edit, needs=["iou_head"])
    cfg = load_config("small/faster_rcnn_R_18_FPN.py", "eager")
    assert (cfg.model.roi_heads.iou_branch.loss_weight, cfg.optimizer.lr) == (3.0, 0.5)
    assert main(["train", "--list-methods"]) == 0
    assert "a keener IoU head" in capsys.readouterr().out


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


@pytest.mark.parametrize(
    ("kind", "methods"), [("mask_rcnn", ""), ("faster_rcnn", "cascade"), ("retinanet", "")]
)
def test_a_model_traces(tmp_path, kind, methods):
    class Boxes(nn.Module):
        def __init__(self):
            super().__init__()
            self.model = tiny_model(kind, methods).eval()

        def forward(self, image):
            found = self.model.inference([{"image": image}], do_postprocess=False)[0]
            return found.pred_boxes.tensor, found.scores

    model, (first, second) = Boxes(), (x["image"].float() for x in make_batch())
    with torch.no_grad():
        torch.jit.trace(model, first).save(str(tmp_path / "a.pt"))
        traced = torch.jit.load(tmp_path / "a.pt")
        assert_close(traced(second), model(second), rtol=1e-4, atol=1e-3)
    assert "iou_d2::" not in str(traced.inlined_graph)


def test_building_a_model_changes_nothing_in_the_process():
    script = """
        import ctypes, cv2, torch
        loads, level = [], cv2.utils.logging.getLogLevel()
        import detectron2.modeling, iou_d2.modeling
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
