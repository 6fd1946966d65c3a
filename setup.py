"""Builds the extension against the installed PyTorch. Metadata is in pyproject.toml."""

import os
from glob import glob

from setuptools import find_namespace_packages, setup

try:
    import torch
    from torch.utils.cpp_extension import CUDA_HOME, BuildExtension, CppExtension, CUDAExtension
except ModuleNotFoundError:
    raise SystemExit(
        "iou_d2 is built against the PyTorch that your Detectron2 uses, which an isolated build "
        "cannot see.\nIn the environment that has both, run: pip install --no-build-isolation ."
    ) from None

if torch.__version__ < "2.10":
    raise SystemExit(f"iou_d2 needs PyTorch 2.10 or later, not {torch.__version__}.")

# With the stable ABIs of PyTorch 2.10 and Python, one build serves later versions of both.
COMMON = ["-O3", "-DTORCH_TARGET_VERSION=0x020a000000000000"]
FLAGS = {
    "cxx": [*COMMON, "-g0", "-fno-trapping-math", "-fvisibility=hidden", "-Wno-psabi"],
    "nvcc": [*COMMON, "-DUSE_CUDA"],
}
FORCE_CUDA = os.environ.get("FORCE_CUDA", "")
WITH_CUDA = FORCE_CUDA != "0" and bool(CUDA_HOME and torch.version.cuda)
if FORCE_CUDA == "1" and not WITH_CUDA:
    raise SystemExit("FORCE_CUDA=1 needs a CUDA build of PyTorch, and a toolkit at CUDA_HOME.")
if WITH_CUDA and not torch.cuda.is_available():
    # With no GPU to ask, PyTorch would not know what to compile for.
    os.environ.setdefault("TORCH_CUDA_ARCH_LIST", "7.5;8.0;9.0+PTX")


def extension(with_cuda):
    return (CUDAExtension if with_cuda else CppExtension)(
        "iou_d2._C",
        sorted(glob("csrc/**/*.cpp", recursive=True) + glob("csrc/cuda/*.cu") * with_cuda),
        depends=sorted(glob("csrc/**/*.*h", recursive=True)),
        extra_compile_args={compiler: list(flags) for compiler, flags in FLAGS.items()},
        py_limited_api=True,
    )


class Build(BuildExtension):
    """A toolkit that is incomplete, or does not suit PyTorch, costs only the CUDA kernels."""

    def run(self):
        compiler = self.compiler  # a run replaces its name with an object
        try:
            super().run()
        except Exception as error:
            if FORCE_CUDA == "1" or not WITH_CUDA:
                raise
            self.warn(f"building without the CUDA kernels, which failed: {error}")
            vars(self.extensions[0]).update(vars(extension(with_cuda=False)))
            self.compiler = compiler
            super().run()


CONFIG_FOLDERS = find_namespace_packages("configs", exclude=["*__pycache__"])

setup(
    packages=[
        *find_namespace_packages(include=["iou_d2", "iou_d2.*"], exclude=["*__pycache__"]),
        "iou_d2.configs",
        *(f"iou_d2.configs.{folder}" for folder in CONFIG_FOLDERS),
    ],
    package_dir={"iou_d2": "iou_d2", "iou_d2.configs": "configs"},
    ext_modules=[extension(WITH_CUDA)],
    cmdclass={"build_ext": Build},
    options={"bdist_wheel": {"py_limited_api": "cp310"}},
)
