PREFIX := $(CURDIR)/.conda
CONDA := $(firstword $(foreach tool,micromamba mamba conda,$(shell command -v $(tool))) $(MAMBA_EXE) $(CONDA_EXE))
RUN := PATH="$(PREFIX)/bin:$$PATH" PYTHONNOUSERSITE=1
PIP := $(RUN) python -m pip install --quiet --root-user-action=ignore
# Without a GPU's driver, `make env` spends no time on the CUDA kernels.
FORCE_CUDA ?= $(if $(shell command -v nvidia-smi),,0)
SITE = $(shell $(RUN) python -c "import sysconfig; print(sysconfig.get_path('purelib'))")
OPERATOR_TESTS := tests/ops/test_pooling.py tests/ops/test_nms.py

.PHONY: env demo test lint bench cuda-compile asan gpu-env gpu-check

env: .conda/.built

demo: env
	@$(RUN) iou-d2 demo --output output/demo

test: lint
	$(RUN) OMP_NUM_THREADS=1 pytest -q --numprocesses auto --maxprocesses 4 --dist loadfile

lint: env
	$(RUN) ruff check .
	$(RUN) ruff format --check .
	$(RUN) mypy

bench: env
	$(RUN) python -m benchmarks $(ARGS)

# Needs nvcc, but neither a GPU nor a CUDA build of PyTorch.
cuda-compile: env
	for source in csrc/cuda/*.cu; do \
	  $(RUN) nvcc -c -std=c++20 -arch=sm_80 --expt-relaxed-constexpr -Werror cross-execution-space-call \
	    -DUSE_CUDA -DTORCH_TARGET_VERSION=0x020a000000000000 -I$(SITE)/torch/include \
	    $$source -o /dev/null || exit; \
	done

# The CPU operators' tests under AddressSanitizer, on a copy of the package.
asan: env
	$(RUN) FORCE_CUDA=0 CXXFLAGS=-fsanitize=address CFLAGS=-fsanitize=address LDFLAGS=-fsanitize=address \
	  python setup.py --quiet build --build-base build/asan-objects --build-lib build/asan --force
	@grep -q __asan_report build/asan/iou_d2/_C.*so || { echo "The build is not instrumented." >&2; exit 1; }
	$(RUN) LD_PRELOAD="$(PREFIX)/lib/libasan.so $(PREFIX)/lib/libstdc++.so" ASAN_OPTIONS=detect_leaks=0 \
	  pytest -q -o pythonpath="build/asan ." tests/ops tests/acceleration -k "not cuda and not reference and not compile"

gpu-env: .conda/.built-for-cuda

# Builds, checks and times the CUDA kernels, then trains briefly in mixed precision on DATA, which
# is what `data.path` takes. Without DATA it trains on generated images. GPU_ENV=active uses the
# Python and the CUDA toolkit on PATH, and neither installs nor downloads a package.
GPU_RUN = $(if $(GPU_ENV),,$(RUN) $(WITH_TOOLKIT))
gpu-check: $(if $(GPU_ENV),,gpu-env)
	$(GPU_RUN) python -c "import sys, torch; sys.exit(0 if torch.cuda.is_available() else 'PyTorch sees no GPU.')"
	$(GPU_RUN) FORCE_CUDA=1 python setup.py --quiet build_ext --inplace --force
	$(GPU_RUN) python -m pytest -q $(OPERATOR_TESTS) tests/test_vectors.py tests/test_gpu.py
	$(GPU_RUN) PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --error-exitcode 1 \
	  python -m pytest -q $(OPERATOR_TESTS) -k "cuda and not reference and not emulated"
	$(GPU_RUN) python -m benchmarks gpu
	$(GPU_RUN) python -m iou_d2 $(if $(DATA),train "data.path=$(DATA)" train.max_iter=300 "train.output_dir=$$(mktemp -d)",demo) \
	  train.device=cuda train.amp.enabled=True $(ARGS)

.conda/.created: environment.yml
	@test -n "$(CONDA)" || { echo "This needs micromamba, mamba or conda on PATH." \
	  "Miniforge has them: https://conda-forge.org/download/" >&2; exit 1; }
	rm -rf .conda
	"$(CONDA)" env create --yes --quiet --prefix "$(PREFIX)" --file $<
	@touch $@

# conda-forge builds Detectron2 only for older Pythons and PyTorches, so its compiled module is left out.
.conda/.detectron2: .conda/.created
	rm -rf build/detectron2
	"$(CONDA)" create --yes --quiet --no-deps --override-channels --channel conda-forge \
	  --prefix "$(CURDIR)/build/detectron2" "detectron2=0.6=cpu_py312*"
	rm build/detectron2/lib/python3.12/site-packages/detectron2/_C.*
	cp -R build/detectron2/lib/python3.12/site-packages/detectron2 "$(SITE)"
	rm -rf build/detectron2
	@touch $@

.conda/.built: .conda/.detectron2 setup.py pyproject.toml $(wildcard csrc/*.* csrc/*/*.*)
	@echo "Installing PyTorch and the other packages, and building the extension"
	@$(if $(TORCH_INDEX),$(PIP) --index-url "$(TORCH_INDEX)" torch torchvision)
	@$(PIP) --group build --group dev
	@IOU_D2_REQUIRE_KERNELS=1 FORCE_CUDA=$(FORCE_CUDA) $(PIP) --no-build-isolation --editable ".[export]"
	@$(PIP) --no-deps --group openvino
	@touch $@

# PyTorch brings CUDA's libraries, and this adds the compiler of the same release.
TOOLKIT = $(firstword $(wildcard $(SITE)/nvidia/cu[0-9]*))
WITH_TOOLKIT = CUDA_HOME="$(TOOLKIT)" PATH="$(PREFIX)/bin:$(TOOLKIT)/bin:$$PATH"
.conda/.built-for-cuda: .conda/.built
	@test -n "$(TOOLKIT)" || { echo "The PyTorch in .conda is not built for CUDA." >&2; exit 1; }
	$(PIP) "cuda-toolkit[nvcc,crt,nvvm,cccl,sanitizer]" torch
	cd "$(TOOLKIT)/lib" && ln -sf libcudart.so.* libcudart.so
	$(RUN) $(WITH_TOOLKIT) FORCE_CUDA=1 python setup.py --quiet build_ext --inplace --force
	rm -rf .conda-gpu && ln -s .conda .conda-gpu
	@touch $@
