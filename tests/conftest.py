import iou_d2  # noqa: F401  # isort: skip

import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import cv2
import pytest
import torch
from models import tiny_config, tiny_zoom_overrides
from torch.utils import cpp_extension

from iou_d2.cli.main import main
from iou_d2.config import save_config
from iou_d2.data.shapes import generate
from iou_d2.ops import backends, library, reference_nms, reference_pooling

ROOT = Path(__file__).parent.parent
OPERATORS = ["pool", "_pool_feature_grad", "_pool_box_grad", "nms_leaders", "soft_nms"]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def emulated_kernels(tmp_path_factory):
    """The CUDA sources, compiled for the host."""
    output = tmp_path_factory.mktemp("emulation") / "kernels.so"
    includes = [*cpp_extension.include_paths(), Path(sys.prefix) / "include"]
    flags = ["-std=c++17", "-O1", "-shared", "-fPIC", "-DTORCH_TARGET_VERSION=0x020a000000000000"]
    source = ROOT / "csrc/cuda/host_emulation.cc"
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


@pytest.fixture(params=["cpu", "twin", "emulated cuda", "cuda", "cuda twin"])
def backend(request, monkeypatch):
    """Runs a test on each implementation of the operators, with tensors made on its device."""
    name = request.param
    if name.startswith("cuda"):
        if not torch.cuda.is_available():
            pytest.skip("needs a GPU")
        monkeypatch.setattr(backends, "CUDA_KERNELS", str(int(name == "cuda")))
    elif name == "twin":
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
def shapes(tmp_path_factory):
    """A folder with train.json, val.json and their images. Tests must not change it."""
    folder = tmp_path_factory.mktemp("shapes")
    generate(folder, "train", 64, seed=0, side=64)
    generate(folder, "val", 8, seed=1, side=64)
    return folder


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
def base_run(train, tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs") / "base"
    assert train(folder, "train.max_iter=300") == 0
    return folder


def attach(train, base_run, method):
    folder, start = base_run.with_name(method), base_run / "model_final.pth"
    settings = [f"train.init_checkpoint={start}", "train.max_iter=250"]
    assert train(folder, "--methods", f"{method},freeze", *settings) == 0
    return folder


@pytest.fixture(scope="session")
def iou_run(train, base_run):
    return attach(train, base_run, "iou_net")


@pytest.fixture(scope="session")
def plus_run(train, base_run):
    return attach(train, base_run, "iou_net_plus")


ZOOM_SETTINGS = [*tiny_zoom_overrides(), "train.max_iter=250", "train.amp.enabled=False"]
ZOOM_SETTINGS += ["optimizer.lr=2e-3"]


@pytest.fixture(scope="session")
def zoom_run(train, base_run):
    folder, start = base_run.with_name("zoom"), base_run / "model_final.pth"
    assert (
        train(folder, "--methods", "zoom,freeze", f"train.init_checkpoint={start}", *ZOOM_SETTINGS)
        == 0
    )
    return folder


@pytest.fixture(scope="session")
def refiner_run(shapes, tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs") / "refiner"
    settings = [f"data.path={shapes}", f"train.output_dir={folder}", *ZOOM_SETTINGS]
    assert main(["train", "--config-file", "box_refiner.py", *settings]) == 0
    return folder
