import sys

import pytest
import torch

from tests.support import runs


@pytest.mark.skipif(
    torch.cuda.is_available() or sys.platform != "linux", reason="needs Linux without a GPU"
)
def test_the_gpu_path_on_a_stand_in(monkeypatch):
    monkeypatch.setenv("PYTORCH_JIT", "0")  # TorchScript runs below the stand-in's reach
    process = runs.start(
        "-m", "pytest", "-q", "-p", "no:cacheprovider", "tests/on_simulated_gpu.py"
    )
    output = process.communicate()[0]
    assert process.returncode == 0, output
