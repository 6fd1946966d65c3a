import os
import random
import shutil
import sys
import textwrap

import pytest
from torch import nn

from iou_d2 import Predictor
from iou_d2.cli.main import main
from iou_d2.config import build, load_config, save_config
from iou_d2.errors import UserError
from iou_d2.lazy import as_literal
from tests.support import runs
from tests.support.commands import predict
from tests.support.models import tiny_config
from tests.support.yacs_configs import FASTER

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
    from tests.support.models import tiny_config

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

    with pytest.raises(UserError, match=r"(?s)beside\.Doubling.*Halved.*Tagging.*trust=True"):
        Predictor("run")

    (project / "mine.py").unlink()
    script = f"""
        import cv2, iou_d2
        from iou_d2.cli.main import main
        run = {str(project / "run")!r}
        image = cv2.imread(run + "/../data/val_0001.png")
        scores = iou_d2.Predictor(run, trust=True)(image)["instances"].scores
        assert 0.05 < scores.max() <= 0.5
        config = run + "/config.yaml"
        resume = ["train", "--config-file", config, "--resume", "train.max_iter=3"]
        assert main(resume) == 1
        assert main([*resume, "--trust"]) == 0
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


ODD_NAMES = [
    os.fsdecode(b"caf\xe9"),
    "${oc.env:HOME}",
    r"a\${b}",
    "${",
    "next\x85line\u2028 \ufeff",
    "two\nformat_version: 9",
    " <b>&'\"#: %s",
]


def test_any_text_survives_saving(tmp_path):
    rng, cfg = random.Random(0), tiny_config()
    pieces = [*"".join(ODD_NAMES), *ODD_NAMES, "\t", "\r", "\x01", "null", "1e3", "\U0001f600"]
    names = ["".join(rng.choices(pieces, k=rng.randint(1, 4))) for _ in range(300)]
    cfg.data.val_images = [as_literal(name) for name in names]
    save_config(cfg, tmp_path / "config.yaml")
    for trust in (False, True):
        assert list(load_config(tmp_path / "config.yaml", trust=trust).data.val_images) == names


def test_a_run_is_usable_whatever_its_files_and_classes_are_called(train, shapes, tmp_path):
    odd = "".join(ODD_NAMES)
    data, run = tmp_path / f"data {odd}", tmp_path / f"run {''.join(ODD_NAMES[1:])}"
    data.mkdir()
    content = runs.read(shapes / "val.json")
    for image in content["images"]:
        name = f"{odd}{'abcdefgh'[image['id'] - 1]}.png".replace("\\", "")  # Windows's separator
        shutil.copy(shapes / image["file_name"], data / name)
        image["file_name"] = name
    classes = [" ".join(odd.split()), "???", r"$\frac$"]
    for category, name in zip(content["categories"], classes, strict=True):
        category["name"] = name
    runs.write(data / "labels.json", content)
    settings = ["data.train_json=", "data.val_json=", f"data.path={data}", "train.report=True"]
    assert train(run, *settings) == 0
    assert "caf\\udce9" in (run / "log.txt").read_text()
    assert "&lt;b&gt;" in (run / "report.html").read_text()

    assert (
        main(["train", "--config-file", str(run / "config.yaml"), "--resume", "train.max_iter=5"])
        == 0
    )
    assert main(["report", str(run)]) == 0
    for _ in range(2):  # the second time, the record of outputs must be read back
        assert predict(run, data, run / "found", "--yolo", "--pictures", "--picture-thresh", 0) == 0
    assert Predictor(run).class_names == classes
    assert len(list(run.glob("found/pictures/*.jpg"))) == 8


def test_a_class_inside_a_plain_dict_is_a_class_again(tmp_path):
    cfg = tiny_config(methods="zoom")
    cfg.model.zoom.network.backbone.options = {"act_layer": nn.Softsign}
    save_config(cfg, tmp_path / "config.yaml")
    backbone = build(load_config(tmp_path / "config.yaml"), "model.zoom.network.backbone")
    assert any(isinstance(layer, nn.Softsign) for layer in backbone.modules())


def test_a_yacs_run_with_registered_parts_opens_with_trust(yacs_options, tmp_path):
    pairs = [str(word) for pair in yacs_options.items() for word in pair]
    assert main(["train", "--config-file", str(FASTER), *pairs, "OUTPUT_DIR", str(tmp_path)]) == 0
    with pytest.raises(UserError, match=r"(?s)Ladder.*MeanHead"):
        Predictor(tmp_path)
    assert type(Predictor(tmp_path, trust=True).model.backbone).__name__ == "Ladder"
