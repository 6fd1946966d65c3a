PREFIX := $(CURDIR)/.conda
CONDA := $(firstword $(foreach tool,micromamba mamba conda,$(shell command -v $(tool))) $(MAMBA_EXE) $(CONDA_EXE))
RUN := PATH="$(PREFIX)/bin:$$PATH" PYTHONNOUSERSITE=1
INSTALL := -m pip install --quiet --root-user-action=ignore --no-build-isolation --no-deps --editable .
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
	  $(RUN) nvcc -c -std=c++17 -arch=sm_80 --expt-relaxed-constexpr -Werror cross-execution-space-call \
	    -DUSE_CUDA -DTORCH_TARGET_VERSION=0x020a000000000000 -I.conda/include $$source -o /dev/null || exit; \
	done

# The CPU operators' tests under AddressSanitizer, on a copy of the package.
asan: env
	$(RUN) CFLAGS=-fsanitize=address LDFLAGS=-fsanitize=address \
	  python setup.py --quiet build --build-base build/asan-objects --build-lib build/asan --force
	@grep -q __asan_report build/asan/iou_d2/_C.*so || { echo "The build is not instrumented." >&2; exit 1; }
	$(RUN) LD_PRELOAD="$(PREFIX)/lib/libasan.so $(PREFIX)/lib/libstdc++.so" ASAN_OPTIONS=detect_leaks=0 \
	  pytest -q -o pythonpath="build/asan ." tests/ops tests/acceleration -k "not cuda and not twin and not compile"

gpu-env: .conda-gpu/.built

# Builds, checks and times the CUDA kernels, then trains briefly in mixed precision on DATA, which
# is what `data.path` takes. Without DATA it trains on generated images. GPU_ENV=active uses the
# environment on PATH rather than making one.
GPU_RUN := PATH="$(PREFIX)-gpu/bin:$$PATH" PYTHONNOUSERSITE=1
gpu-check: $(if $(GPU_ENV),,gpu-env)
	$(GPU_RUN) python -c "import sys, torch; sys.exit(0 if torch.cuda.is_available() else 'PyTorch sees no GPU.')"
	$(GPU_RUN) FORCE_CUDA=1 python $(INSTALL)
	$(GPU_RUN) python -m pytest -q $(OPERATOR_TESTS) tests/test_vectors.py tests/test_gpu.py
	$(GPU_RUN) PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --error-exitcode 1 \
	  python -m pytest -q $(OPERATOR_TESTS) -k "cuda and not twin and not emulated"
	$(GPU_RUN) python -m benchmarks gpu
	$(GPU_RUN) iou-d2 $(if $(DATA),train "data.path=$(DATA)" train.max_iter=300 "train.output_dir=$$(mktemp -d)",demo) \
	  train.device=cuda train.amp.enabled=True $(ARGS)

.conda/.created: environment.yml
.conda-gpu/.created: environment-gpu.yml
.conda/.created .conda-gpu/.created:
	@test -n "$(CONDA)" || { echo "This needs micromamba, mamba or conda on PATH." \
	  "Miniforge has them: https://conda-forge.org/download/" >&2; exit 1; }
	rm -rf $(@D)
	"$(CONDA)" env create --yes --quiet --prefix "$(CURDIR)/$(@D)" --file $<
	@touch $@

%/.built: %/.created setup.py pyproject.toml $(wildcard csrc/*.* csrc/*/*.*)
	@echo "Building the extension"
	@PATH="$(CURDIR)/$*/bin:$$PATH" PYTHONNOUSERSITE=1 python $(INSTALL)
	@touch $@
