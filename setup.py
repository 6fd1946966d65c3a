"""Builds the extension against the installed PyTorch. Metadata is in pyproject.toml."""

import os
import sys
from glob import glob

import torch
from setuptools import find_namespace_packages, setup
from torch.utils.cpp_extension import CUDA_HOME, BuildExtension, CppExtension, CUDAExtension

# With the stable ABIs of PyTorch 2.10 and Python, one build serves later versions of both.
COMMON = ["-O3", "-DTORCH_TARGET_VERSION=0x020a000000000000"]
FLAGS = {
    "cxx": [*COMMON, "-g0", "-fno-trapping-math", "-fvisibility=hidden", "-Wno-psabi"],
    "nvcc": [*COMMON, "-DUSE_CUDA"],
}
FORCE_CUDA = os.environ.get("FORCE_CUDA", "")
REQUIRE_KERNELS = FORCE_CUDA == "1" or os.environ.get("IOU_D2_REQUIRE_KERNELS") == "1"
WITH_CUDA = FORCE_CUDA != "0" and bool(CUDA_HOME and torch.version.cuda)
if FORCE_CUDA == "1" and not WITH_CUDA:
    raise SystemExit("FORCE_CUDA=1 needs a CUDA build of PyTorch, and a toolkit at CUDA_HOME.")
if WITH_CUDA and not torch.cuda.is_available():
    # With no GPU to ask, PyTorch would not know what to compile for.
    os.environ.setdefault("TORCH_CUDA_ARCH_LIST", "7.5;8.0;9.0+PTX")


def extension(with_cuda):
    sources = glob("csrc/**/*.cpp", recursive=True)
    if with_cuda:
        sources += glob("csrc/cuda/*.cu")
    return (CUDAExtension if with_cuda else CppExtension)(
        "iou_d2._C",
        sorted(sources),
        depends=sorted(glob("csrc/**/*.*h", recursive=True)),
        extra_compile_args={compiler: list(flags) for compiler, flags in FLAGS.items()},
        py_limited_api=True,
    )


class Build(BuildExtension):
    """A compiler that is missing or fails costs only the kernels that it would have built."""

    def run(self):
        if WITH_CUDA:
            if self.attempt("the CUDA kernels", required=FORCE_CUDA == "1"):
                return
            vars(self.extensions[0]).update(vars(extension(with_cuda=False)))
        if not self.attempt("its compiled kernels", required=REQUIRE_KERNELS):
            self.extensions.clear()

    def attempt(self, what, required):
        # A run replaces the compiler's name with an object, and turns `inplace` off until it ends.
        compiler, inplace = self.compiler, self.inplace
        try:
            super().run()
        except Exception as error:
            if required:
                raise
            self.warn(f"iou_d2 is installed without {what}, which did not build: {error}")
            self.compiler, self.inplace = compiler, inplace
            return False
        return True


CONFIG_FOLDERS = find_namespace_packages("configs", exclude=["*__pycache__"])

setup(
    packages=[
        *find_namespace_packages(include=["iou_d2", "iou_d2.*"], exclude=["*__pycache__"]),
        "iou_d2.configs",
        *(f"iou_d2.configs.{folder}" for folder in CONFIG_FOLDERS),
    ],
    package_dir={"iou_d2": "iou_d2", "iou_d2.configs": "configs"},
    # The kernels use GCC's and Clang's vector types, which MSVC lacks.
    ext_modules=[] if sys.platform == "win32" else [extension(WITH_CUDA)],
    cmdclass={"build_ext": Build},
    options={"bdist_wheel": {"py_limited_api": "cp314"}},
)
