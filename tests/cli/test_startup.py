import pytest
from detectron2.layers import wrappers

from iou_d2.cli.main import main
from tests.support import runs

SCRIPT = """
import sys
from iou_d2.cli.main import main
assert main() == 0
assert "timm" in sys.modules and "torch._dynamo" not in sys.modules
"""


@pytest.mark.skipif(
    hasattr(wrappers, "disable_torch_compiler"),
    reason="this Detectron2 imports the compiler itself",
)
def test_predict_finds_the_same_without_importing_the_compiler(zoom_run, shapes, tmp_path):
    command = ["predict", str(zoom_run), str(shapes / "val_0001.png"), "--output"]
    process = runs.start("-c", SCRIPT, *command, tmp_path / "quick")
    output = process.communicate()[0]
    assert process.returncode == 0, output
    assert main([*command, str(tmp_path / "plain")]) == 0
    assert runs.results(tmp_path / "quick") == runs.results(tmp_path / "plain")
