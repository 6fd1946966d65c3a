import pickle
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from omegaconf import OmegaConf
from torch.testing import assert_close

from iou_d2.checkpoint.files import read_weights
from iou_d2.errors import UserError


def test_checkpoints_carry_a_version_and_their_classes(base_run):
    content = torch.load(base_run / "model_final.pth", weights_only=True)
    assert content["format_version"] == 2
    assert content["classes"] == [
        {"id": k, "name": x} for k, x in enumerate(["ellipse", "rectangle", "triangle"], 1)
    ]
    assert all(tensor.is_contiguous() for tensor in content["model"].values())


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.parametrize("suffix", [".pth", ".pkl"])
def test_loading_runs_no_code(tmp_path, suffix):
    content, path = {"model": {"a": Touch(tmp_path / "ran")}}, tmp_path / f"a{suffix}"
    torch.save(content, path) if suffix == ".pth" else path.write_bytes(pickle.dumps(content))
    with pytest.raises(UserError, match="would run"):
        read_weights(str(path))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("suffix", [".pth", ".pkl", ".safetensors"])
def test_a_damaged_file_is_named(base_run, tmp_path, suffix):
    (tmp_path / f"cut{suffix}").write_bytes((base_run / "model_final.pth").read_bytes()[:5000])
    with pytest.raises(UserError, match=f"cut{suffix}"):
        read_weights(str(tmp_path / f"cut{suffix}"))


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_detectron2_files_with_numpy_and_config_values(tmp_path, protocol):
    settings = OmegaConf.create({"betas": [0.9, 0.99]}, flags={"allow_objects": True})
    (tmp_path / "a.pkl").write_bytes(
        pickle.dumps({"model": {"a": np.ones((2, 3), "float32")}}, protocol)
    )
    torch.save(
        {"model": {"a": torch.ones(2, 3)}, "best": np.float64(0.5), "betas": settings.betas},
        tmp_path / "a.pth",
    )
    for name in ("a.pkl", "a.pth"):
        assert_close(read_weights(str(tmp_path / name)).tensors, {"a": torch.ones(2, 3)})


def test_damaged_weights_are_refused(base_run, tmp_path):
    path = shutil.copy(base_run / "model_final.pth", tmp_path)
    start = max(zipfile.ZipFile(path).infolist(), key=lambda x: x.file_size).header_offset + 999
    with (tmp_path / "model_final.pth").open("r+b") as file:
        file.seek(start)
        file.write(bytes(64))
    with pytest.raises(UserError, match=r"model_final\.pth: it is damaged"):
        read_weights(path)
