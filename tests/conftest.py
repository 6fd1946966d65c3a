import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
from torch.utils import cpp_extension

from iou_d2.ops import library, plain_nms, plain_pooling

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
        monkeypatch.setattr(library, "_USE_CUDA_KERNELS", name == "cuda")
    elif name == "twin":
        monkeypatch.setattr(library.kernels, "pool", plain_pooling.plain_pool_pyramid)
        monkeypatch.setattr(library.kernels, "nms_leaders", plain_nms.plain_nms_leaders)
    elif name == "emulated cuda":
        if sys.platform != "linux":
            pytest.skip("the emulation needs Linux")
        kernels = request.getfixturevalue("emulated_kernels")
        for operator in OPERATORS:
            monkeypatch.setattr(library.kernels, operator, getattr(kernels, operator))
    with torch.device("cuda") if name.startswith("cuda") else nullcontext():
        yield name
