"""An install on a machine that has no compiler."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.support import runs

SOURCES = ["setup.py", "pyproject.toml", "README.md", "csrc", "configs", "iou_d2"]


def python(*arguments, cwd, **variables):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(
        command, cwd=cwd, env=os.environ | variables, capture_output=True, text=True
    )


@pytest.fixture(scope="module")
def install(tmp_path_factory):
    """Calls pip on a copy of the source, and returns its process and where it installed."""
    folder = tmp_path_factory.mktemp("source")
    for name in SOURCES:
        if (runs.ROOT / name).is_dir():
            built = shutil.ignore_patterns("*.so", "__pycache__")
            shutil.copytree(runs.ROOT / name, folder / name, ignore=built)
        else:
            shutil.copy(runs.ROOT / name, folder)

    def run(**variables):
        target, missing = tmp_path_factory.mktemp("site"), str(folder / "no-compiler")
        flags = ["--no-index", "--no-deps", "--no-build-isolation", "--no-compile"]
        variables |= {"CC": missing, "CXX": missing, "FORCE_CUDA": "0"}
        process = python(
            "-m", "pip", "install", *flags, "--target", target, ".", cwd=folder, **variables
        )
        return process, target

    return run


def test_it_says_so_once_and_finds_the_same_boxes(install, zoom_run, shapes, tmp_path):
    process, site = install()
    assert process.returncode == 0, process.stderr
    assert not list(site.rglob("*.so"))

    # -S keeps an editable install of this checkout from supplying the extension.
    path = os.pathsep.join([str(site), *filter(None, sys.path)])
    train = ["-S", "-m", "iou_d2", "train", "--config-file", zoom_run / "config.yaml"]
    train += [f"train.init_checkpoint={zoom_run / 'model_final.pth'}"]
    output = f"train.output_dir={tmp_path / 'scored'}"
    process = python(*train, "--eval-only", output, cwd=tmp_path, PYTHONPATH=path)
    assert process.returncode == 0, process.stderr
    assert process.stdout.count("without its compiled kernels") == 1
    plain, compiled = runs.results(tmp_path / "scored"), runs.results(zoom_run)
    assert len(compiled) > 8
    for got, wanted in zip(plain, compiled, strict=True):
        assert got["category_id"] == wanted["category_id"]
        assert got["bbox"] == pytest.approx(wanted["bbox"], abs=0.02)
        assert got["score"] == pytest.approx(wanted["score"], abs=1e-3)


def test_the_kernels_can_be_required(install):
    process, site = install(IOU_D2_REQUIRE_KERNELS="1")
    assert process.returncode != 0
    assert "no-compiler" in process.stderr
    assert not list(site.iterdir())
