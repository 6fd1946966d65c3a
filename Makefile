PREFIX := $(CURDIR)/.conda
CONDA := $(firstword $(foreach tool,micromamba mamba conda,$(shell command -v $(tool))) $(MAMBA_EXE) $(CONDA_EXE))
RUN := PATH="$(PREFIX)/bin:$$PATH" PYTHONNOUSERSITE=1

.PHONY: env demo test lint bench

env: .conda/.built

demo: env
	@$(RUN) iou-d2 demo --output output/demo

test: lint
	$(RUN) pytest -q

lint: env
	$(RUN) ruff check .
	$(RUN) ruff format --check .
	$(RUN) mypy

bench: env
	$(RUN) python -m benchmarks

.conda/.created: environment.yml
	@test -n "$(CONDA)" || { echo "make env needs micromamba, mamba or conda on PATH." \
	  "Miniforge has them: https://conda-forge.org/download/" >&2; exit 1; }
	rm -rf .conda
	"$(CONDA)" env create --yes --quiet --prefix "$(PREFIX)" --file environment.yml
	@touch $@

.conda/.built: .conda/.created setup.py pyproject.toml $(wildcard csrc/*.* csrc/*/*.*)
	@echo "Building the extension"
	@$(RUN) python -m pip install --quiet --root-user-action=ignore --no-build-isolation --no-deps --editable .
	@touch $@
