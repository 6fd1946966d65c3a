"""A run folder is data. Each config here would leave a marker file, or import `planted`."""

import random
import re
import shutil
import sys

import pytest
import torch
import yaml
from detectron2.config import LazyConfig
from detectron2.data import DatasetCatalog
from detectron2.model_zoo import get_config as stock_config
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from iou_d2 import Predictor, add_methods
from iou_d2.cli.main import main
from iou_d2.config import build, load_config, save_config
from iou_d2.config.loading import load_run_config, read_saved_config
from iou_d2.config.trust import without_resolvers
from iou_d2.errors import UserError
from iou_d2.model_zoo import list_configs
from tests.support import runs
from tests.support.methods import EVERYTHING
from tests.support.models import save_run, tiny_config
from tests.support.yacs_configs import FASTER, ZOO, tutorial_config

LOCATE = "detectron2.utils.registry.locate"
TIMM = "iou_d2.modeling.TimmBackbone"
PLANTED = {"_target_": "planted.Part"}


@pytest.fixture(scope="module")
def clean_run(tmp_path_factory):
    return save_run(tiny_config(), tmp_path_factory.mktemp("clean") / "run")


@pytest.fixture
def run(clean_run, tmp_path, monkeypatch):
    """A copy, beside an importable module that nothing may import."""
    (tmp_path / "planted.py").write_text("from torch.nn import Identity as Part")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    yield shutil.copytree(clean_run, tmp_path / "run")
    assert sys.modules.pop("planted", None) is None
    assert not (tmp_path / "marker").exists()
    assert "run" not in sys.path


def edit(run, settings):
    tree = yaml.safe_load((run / "config.yaml").read_text())
    for key, value in settings.items():
        *parents, name = key.split(".")
        node = tree
        for parent in parents:
            node = node[parent]
        node[name] = value
    (run / "config.yaml").write_text(yaml.safe_dump(tree))
    return run / "config.yaml"


def located(name):
    return {"_target_": LOCATE, "name": name}


def with_slots(own, ours):
    return {"_target_": {"_target_": "iou_d2.modeling.with_slots", "own": own, "ours": ours}}


@pytest.mark.parametrize(
    ("part", "named"),
    [
        (PLANTED, "planted.Part"),
        ({"_target_": "os.mkdir", "path": "marker"}, "os.mkdir"),
        ({"_target_": "torch.nn.modules.module.torch.load", "f": "marker"}, "torch.load"),
        ({"_target_": "detectron2.utils.file_io.PathManager.mkdirs", "path": "marker"}, "mkdirs"),
        ({"_target_": "detectron2.modeling.MMDetBackbone"}, "MMDetBackbone"),
        ({"_target_": "detectron2.modeling.build_model"}, "build_model"),
        ({"_target_": "iou_d2.Predictor", "run_dir": "run", "trust": True}, "Predictor"),
        ({"_target_": "iou_d2.config.unpickle", "python": "3", "pickled": ""}, "pickled"),
        ({"_target_": "${.name}", "name": "planted.Part"}, "${.name}"),
        ({"_target_": located("planted.Part")}, "planted.Part"),
        ({"_target_": located("torch.nn.ReLU")}, "computed"),
        ([{"_target_": "builtins.dict", "a": PLANTED}], "planted.Part"),
        (located("planted.Part"), "planted.Part"),
        (located("${model.input_format}"), "input_format"),
        (with_slots(located("torch.nn.ReLU"), "planted.Part"), "planted.Part"),
        (with_slots(located("planted.Part"), "iou_d2.modeling.IoURCNN"), "planted.Part"),
        ({"_target_": "iou_d2.modeling.with_balance", "build": located(LOCATE)}, "locate"),
        ({"_target_": "iou_d2.modeling.with_balance", "build": located(TIMM)}, "TimmBackbone"),
        ({"_target_": TIMM, "name": "local-dir:run"}, "local-dir:run"),
        ({"_target_": TIMM, "name": "resnet18", "options": {"checkpoint_path": "a"}}, "options"),
        ({"_target_": TIMM, "name": "resnet18", "options": [["cache_dir", "marker"]]}, "options"),
        ({"_target_": "detectron2.data.get_detection_dataset_dicts", "proposal_files": "a"}, "pro"),
        ({"_target_": "detectron2.data.build_detection_test_loader", "cfg": {}}, "cfg"),
        ("${oc.env:HOME}", "oc.env"),
        ("${oc.create:{_target_: planted.Part}}", "oc.create"),
        (r"\${oc.env:HOME}", "oc.env"),  # which one more round of resolving would call
        ("${data.classes}", "data.classes"),  # the checkpoint's text
        ("${train.hooks}", "planted.Part"),
    ],
)
def test_foreign_parts_of_a_model_are_refused_by_name(run, part, named):
    edit(run, {"model.backbone.top_block": part, "train.hooks": [PLANTED]})
    with pytest.raises(UserError, match="--trust or trust=True") as error:
        Predictor(run)
    assert named in str(error.value)


@pytest.mark.parametrize("name", ["mask_rcnn_v1", "auto_v2", "auto_v3"])
def test_migrating_an_old_config_imports_nothing(run, name):
    saved = (runs.ROOT / f"tests/saved/{name}.yaml").read_text()
    (run / "config.yaml").write_text(re.sub(r"_target_: [\w.]+", "_target_: planted.Part", saved))
    with pytest.raises(UserError, match=r"model: planted\.Part"):
        load_run_config(run / "config.yaml")


def test_a_link_in_a_run_is_not_written_through(run, capsys):
    (run / ".iou_d2_outputs").symlink_to(run.parent / "marker")
    assert main(["report", str(run)]) == 1
    assert "is a link" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["local-dir:run", "planted.Part"])
def test_the_backbone_shorthand_takes_only_timms_own_names(run, name):
    with pytest.raises(UserError, match=r"train\.backbone"):
        load_run_config(edit(run, {"train.backbone": name}))


@pytest.mark.parametrize("command", ["predict", "refine", "export", "report", "train"])
def test_every_command_refuses_and_names_the_way(run, shapes, command, capsys):
    edit(run, {"model.roi_heads.box_head._target_": "planted.Part", "import_folders": ["run"]})
    arguments = {
        "predict": [run, shapes / "val_0001.png", "--output", "out"],
        "refine": [run, shapes / "val.json", "--output", "out.json"],
        "export": [run, "--output", "out.onnx"],
        "report": [run],
        "train": ["--config-file", run / "config.yaml", "--eval-only"],
    }
    assert main([command, *map(str, arguments[command])]) == 1
    assert "model.roi_heads.box_head: planted.Part\nIf you trust" in capsys.readouterr().err


def test_trust_runs_the_owners_classes(run, shapes):
    edit(run, {"model.backbone.bottom_up.stem.norm": located("planted.Part")})
    stem = build(load_run_config(run / "config.yaml", trust=True), "model.backbone.bottom_up.stem")
    assert isinstance(stem.conv1.norm, torch.nn.Identity)
    assert sys.modules.pop("planted")


def test_what_prediction_never_builds_needs_no_trust_and_never_runs(run, clean_run, image):
    loader = {"name": "planted_set", "metadata": {}, "folder": ".", "load": located("planted.Part")}
    settings = {
        "train.hooks": [PLANTED],
        "optimizer": PLANTED,
        "lr_multiplier": "${oc.env:HOME}",
        "dataloader.evaluator": PLANTED,
        "dataloader.train.mapper._target_": "planted.Part",
        "dataloader.test.mapper.image_format": "${...train.mapper.image_format}",
        "import_folders": ["run"],
        "catalog": [loader],
    }
    config = edit(run, settings)
    config.write_text(f"{config.read_text()}note: !!python/object/apply:os.mkdir [marker]\n")
    found, wanted = (Predictor(x)(image)["instances"].scores for x in (run, clean_run))
    assert len(wanted)
    assert torch.equal(found, wanted)
    assert "planted_set" not in DatasetCatalog
    assert read_saved_config(config).optimizer == PLANTED
    with pytest.raises(UserError, match=r"(?s)planted\.Part.*--trust"):
        build(load_run_config(config), "dataloader.train.mapper")
    with pytest.raises(UserError, match=r"(?s)catalog.0.load.*train.hooks.0.*os\.mkdir"):
        load_config(config)


def test_aliases_cannot_blow_a_config_up(run):
    lines = ["a0: &a0 [0]"] + [f"a{k + 1}: &a{k + 1} [{f'*a{k}, ' * 9}]" for k in range(12)]
    (run / "config.yaml").write_text("\n".join(lines))
    with pytest.raises(UserError, match="limit"):
        load_run_config(run / "config.yaml")


def test_no_text_that_calls_a_resolver_passes():
    calls, rng = [], random.Random(0)
    OmegaConf.register_new_resolver("spy", lambda *_: calls.append(1) or "", replace=True)
    pieces = ["${", "${", "${spy:}", "spy", ":", "}", "}", "\\", " ", "${b}", "$", "{", "."]
    called = 0
    for _ in range(3000):
        text = "".join(rng.choices(pieces, k=rng.randint(1, 5)))
        calls.clear()
        try:
            OmegaConf.create({"a": text, "b": "spy"}).get("a")
        except OmegaConfBaseException:
            continue
        called += bool(calls)
        assert not calls or without_resolvers(text) != text, text
    OmegaConf.clear_resolver("spy")
    assert called > 100


@pytest.mark.parametrize(
    "line",
    [
        "VIS_PERIOD: !!python/object/apply:os.mkdir [marker]",
        "_BASE_: tagged.yaml",
        "_BASE_: ../outside.yaml",
        "MODEL: {PIXEL_MEAN: [{_target_: planted.Part}]}",
        r"""MODEL: {PIXEL_MEAN: '[{"_t\x61rget_": "planted.Part"}]'}""",
        "INPUT: {FORMAT: '${oc.env:HOME}'}",
        "MODEL: {IOU_D2: {BACKBONE: 'local-dir:run'}}",
        "MODEL: {IOU_D2: {OVERRIDES: [model._target_=planted.Part, model.vis_period=1]}}",
        "MODEL: {IOU_D2: {OVERRIDES: ['train.backbone=local-dir:run']}}",
    ],
)
def test_a_dumped_yacs_config_is_data_too(run, yacs_options, line):
    (run / "base.yaml").write_text(tutorial_config(yacs_options, run).dump())
    (run / "tagged.yaml").write_text("SEED: !!python/object/apply:os.mkdir [marker]")
    (run.parent / "outside.yaml").write_text("SEED: 1")
    (run / "config.yaml").write_text("_BASE_: base.yaml")
    assert load_run_config(run / "config.yaml").model.roi_heads.num_classes == 3
    (run / "config.yaml").write_text(line if "_BASE_" in line else f"_BASE_: base.yaml\n{line}")
    with pytest.raises(UserError, match="--trust"):
        load_run_config(run / "config.yaml")


def test_the_yacs_text_in_a_saved_config_takes_no_tags(run):
    save_config(load_config(FASTER), run / "config.yaml")
    assert load_config(run / "config.yaml").model.roi_heads.num_classes == 80
    edit(run, {"yacs.text": "SEED: !!python/object/apply:os.mkdir [marker]"})
    with pytest.raises(UserError, match=r"os\.mkdir"):
        Predictor(run)


def test_a_config_that_is_no_runs_is_a_program():
    """The zoo computes these anchors with a Python tag, in a base from another folder."""
    cfg = load_config(ZOO / "COCO-Detection/retinanet_R_50_FPN_1x.yaml")
    assert build(cfg, "model.cfg").MODEL.ANCHOR_GENERATOR.SIZES[0][1] == 32 * 2 ** (1 / 3)


def test_nothing_of_ours_needs_trust(tmp_path):
    configs = [load_config(name) for name in list_configs()]
    configs += [tiny_config(kind, methods) for kind, methods in EVERYTHING.items()]
    for cfg in configs:
        save_config(cfg, tmp_path / "config.yaml")
        assert load_config(tmp_path / "config.yaml").model.keys() == cfg.model.keys()


def test_a_dumped_stock_config_needs_no_trust(tmp_path):
    cfg = stock_config("COCO-InstanceSegmentation/mask_rcnn_R_50_FPN_1x.py")
    add_methods(cfg, "iou_net")
    LazyConfig.save(cfg, str(tmp_path / "config.yaml"))
    assert load_config(tmp_path / "config.yaml").model.roi_heads.iou_branch


def test_a_registered_coco_file_is_found_again_without_trust(run, shapes):
    content = runs.read(shapes / "val.json")
    for k, category in enumerate(content["categories"]):
        category["name"] = f"class {k}"
    files = {"json_file": str(runs.write(run / "val.json", content)), "image_root": str(shapes)}
    entry = {"name": "saved_val", "metadata": files | {"evaluator_type": "coco"}}
    edit(run, {"catalog": [entry], "dataloader.test.dataset.names": "saved_val"})
    assert main(["report", str(run), "--max-images", "2"]) == 0
