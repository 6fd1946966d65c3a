import pytest
import torch
from torch.testing import assert_close

from tests.support import runs
from tests.support.commands import ALL, evaluate


@pytest.mark.skipif(torch.cuda.is_available(), reason="checks CPU processes")
def test_two_processes_of_which_one_sees_only_empty_images(train, base_run, shapes, tmp_path):
    content = runs.read(shapes / "train.json")
    content["annotations"] = [x for x in content["annotations"] if x["image_id"] % 2]
    settings = [
        *("--methods", ALL, f"train.init_checkpoint={base_run / 'model_final.pth'}"),
        f"data.train_json={runs.write(tmp_path / 'half_empty.json', content)}",
        f"data.image_root={shapes}",
        "dataloader.train.dataset.filter_empty=False",
    ]
    torchrun = [
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
        "--local-addr=127.0.0.1",
    ]
    process = runs.start(
        *torchrun,
        "tests/support/two_ranks.py",
        tmp_path,
        *train.arguments(tmp_path / "run", *settings),
    )
    output = process.communicate(timeout=300)[0]
    assert process.returncode == 0, output
    assert "Warning" not in output
    first, second = (torch.load(tmp_path / f"rank{rank}.pth") for rank in range(2))
    assert first["objects"] > 0 == second["objects"]
    assert_close(first["parameters"], second["parameters"], rtol=0, atol=0)

    flags = ["--eval-only", "--num-gpus", "2", f"train.output_dir={tmp_path / 'two'}"]
    process = runs.start("train_net.py", "--config-file", tmp_path / "run" / "config.yaml", *flags)
    output = process.communicate(timeout=300)[0]
    assert process.returncode == 0, output
    alone = evaluate(tmp_path / "run", tmp_path / "one")
    for shared in (tmp_path / "two", tmp_path / "run"):
        assert runs.metrics(shared) == pytest.approx(runs.metrics(alone), abs=0.1)
        scores = [[x["score"] for x in runs.results(folder)] for folder in (shared, alone)]
        assert scores[0] == pytest.approx(scores[1], abs=1e-3)
        assert len(scores[0]) > 8


@pytest.mark.parametrize(("device", "backend"), [("cpu", "gloo"), ("cuda", "nccl")])
def test_the_process_group_follows_the_device_and_waits_as_long_as_detectron2s(
    train, tmp_path, monkeypatch, device, backend
):
    def joined(name, *, timeout, **_):
        raise SystemExit(f"{name} {timeout}")

    for key, value in {"WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2, "RANK": 0, "LOCAL_RANK": 0}.items():
        monkeypatch.setenv(key, str(value))
    for name, answer in {"is_available": True, "current_device": 0, "set_device": None}.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)
    monkeypatch.setattr(torch.distributed, "init_process_group", joined)
    with pytest.raises(SystemExit, match=f"{backend} 0:30:00"):
        train(tmp_path, f"train.device={device}")
