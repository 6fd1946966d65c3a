import shutil
import subprocess
import sys
from contextlib import nullcontext
from functools import cache
from pathlib import Path

import cv2
import pytest
import torch
from filelock import FileLock
from torch.utils import cpp_extension

from iou_d2.cli.main import main
from iou_d2.config import save_config
from iou_d2.data.shapes import generate
from iou_d2.ops import backends, library, reference_nms, reference_pooling
from tests.support import runs
from tests.support.models import ZOOM_SETTINGS, tiny_config

OPERATORS = ["pool", "_pool_feature_grad", "_pool_box_grad"]


def pytest_addoption(parser):
    parser.addoption(
        "--keep",
        type=Path,
        metavar="FOLDER",
        help="keep the tiny trained runs here, and use them again; delete it to train them anew",
    )


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """Logs may name files that are not UTF-8, which parallel workers cannot send as they are."""
    report = yield
    report.sections = [
        (title, text.encode(errors="backslashreplace").decode()) for title, text in report.sections
    ]
    return report


@pytest.fixture(scope="session")
def made_once(request, tmp_path_factory):
    """Returns a folder that `make` has filled. All of xdist's workers get the same one."""
    root = tmp_path_factory.getbasetemp()
    if hasattr(request.config, "workerinput"):
        root = root.parent
    root = (request.config.getoption("keep") or root / "shared").resolve()
    root.mkdir(parents=True, exist_ok=True)

    def folder_of(name, make):
        folder, finished = root / name, root / f"{name}.finished"
        with FileLock(root / f"{name}.lock"):
            if not finished.exists():
                shutil.rmtree(folder, ignore_errors=True)
                folder.mkdir()
                make(folder)
                finished.touch()
        return folder

    return folder_of


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def emulated_kernels(tmp_path_factory):
    """The CUDA sources, compiled for the host."""
    output = tmp_path_factory.mktemp("emulation") / "kernels.so"
    includes = [*cpp_extension.include_paths(), Path(sys.prefix) / "include"]
    flags = ["-std=c++20", "-O1", "-shared", "-fPIC", "-DTORCH_TARGET_VERSION=0x020a000000000000"]
    source = runs.ROOT / "csrc/cuda/host_emulation.cc"
    libraries = [f"-L{path}" for path in cpp_extension.library_paths()]
    command = [
        "c++",
        *flags,
        *(f"-I{path}" for path in includes),
        source,
        *libraries,
        "-ltorch_cpu",
    ]
    subprocess.run([*command, "-o", output], check=True)
    torch.ops.load_library(output)
    torch.library.register_autograd(
        "iou_d2_emulated::pool", library._pool_backward, setup_context=library._save_pool_inputs
    )
    return torch.ops.iou_d2_emulated


@pytest.fixture(params=["cpu", "reference", "emulated cuda", "cuda", "cuda reference"])
def backend(request, monkeypatch):
    """Runs a test on each implementation of the operators, with tensors made on its device."""
    name = request.param
    if name.startswith("cuda"):
        if not torch.cuda.is_available():
            pytest.skip("needs a GPU")
        monkeypatch.setattr(backends, "CUDA_KERNELS", str(int(name == "cuda")))
    elif name == "reference":
        monkeypatch.setattr(library.kernels, "pool", reference_pooling.reference_pool_pyramid)
        monkeypatch.setattr(library.kernels, "nms_leaders", reference_nms.reference_nms_leaders)
        monkeypatch.setattr(library.kernels, "soft_nms", reference_nms.reference_soft_nms)
    elif name == "emulated cuda":
        if sys.platform != "linux":
            pytest.skip("the emulation needs Linux")
        kernels = request.getfixturevalue("emulated_kernels")
        for operator in OPERATORS:
            monkeypatch.setattr(library.kernels, operator, getattr(kernels, operator))
    with torch.device("cuda") if name.startswith("cuda") else nullcontext():
        yield name


@pytest.fixture(scope="session")
def shapes(made_once):
    """A folder with train.json, val.json and their images. Tests must not change it."""

    def make(folder):
        generate(folder, "train", 64, seed=0, side=64)
        generate(folder, "val", 8, seed=1, side=64)

    return made_once("shapes", make)


@pytest.fixture
def content(shapes):
    return runs.read(shapes / "val.json")


@pytest.fixture
def image(shapes):
    return cv2.imread(str(shapes / "val_0001.png"))


@pytest.fixture(scope="session")
def train(shapes, tmp_path_factory):
    """Calls `iou-d2 train` on a tiny model and the shapes, and returns the exit status."""
    config = tmp_path_factory.mktemp("config") / "tiny.yaml"
    cfg = tiny_config()
    cfg.data.update(train_json=str(shapes / "train.json"), val_json=str(shapes / "val.json"))
    for split in ("train", "test"):
        cfg.dataloader[split].mapper.augmentations[0].short_edge_length = [96, 96]
    cfg.train.update(init_checkpoint="", max_iter=4, device="cpu")
    cfg.train.amp.enabled = False
    cfg.optimizer.lr = 4e-3
    cfg.optimizer.params.backbone_lr_factor = 1.0
    cfg.lr_multiplier.warmup_iters = 10
    save_config(cfg, config)

    def run(output, *arguments):
        return main(["train", *run.arguments(output, *arguments)])

    run.arguments = lambda output, *rest: [
        "--config-file",
        str(config),
        f"train.output_dir={output}",
        *map(str, rest),
    ]
    return run


@pytest.fixture(scope="session")
def trained(made_once, tmp_path_factory):
    """Returns this worker's own copy of a run, since reports are written into it."""
    copies = tmp_path_factory.mktemp("runs")

    def run_of(name, command):
        def make(folder):
            assert command(folder) == 0

        return shutil.copytree(made_once(name, make), copies / name)

    return run_of


@pytest.fixture(scope="session")
def base_run(trained, train):
    return trained("base", lambda folder: train(folder, "train.max_iter=300"))


@pytest.fixture(scope="session")
def attach(trained, train, base_run):
    """Trains a method on top of the frozen base run."""

    def run_of(method, *settings):
        start = f"train.init_checkpoint={base_run / 'model_final.pth'}"
        arguments = ["--methods", f"{method},freeze", start, *settings]
        return trained(method, lambda folder: train(folder, *arguments))

    return run_of


@pytest.fixture(scope="session")
def iou_run(attach):
    return attach("iou_net", "train.max_iter=250")


@pytest.fixture(scope="session")
def plus_run(attach):
    return attach("iou_net_plus", "train.max_iter=250")


@pytest.fixture(scope="session")
def zoom_run(attach):
    return attach("zoom", *ZOOM_SETTINGS)


@pytest.fixture(scope="session")
def calibrated(trained, made_once):
    """Calibrates a copy of a run, whose own validation images are too few for that."""
    held_out = made_once("held_out", lambda folder: generate(folder, "a", 40, seed=2, side=64))

    def copy_of(run):
        def command(folder):
            shutil.copytree(run, folder, dirs_exist_ok=True)
            return main(["calibrate", str(folder), "--set", f"data.val_json={held_out / 'a.json'}"])

        return trained(f"calibrated_{run.name}", command)

    return cache(copy_of)


@pytest.fixture(scope="session")
def refiner_run(trained, shapes):
    arguments = ["train", "--config-file", "box_refiner.py", f"data.path={shapes}", *ZOOM_SETTINGS]
    return trained("refiner", lambda folder: main([*arguments, f"train.output_dir={folder}"]))
