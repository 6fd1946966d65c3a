"""train_net.py, with every other image for each rank, and a record of what each rank ends with."""

import sys
from itertools import repeat
from pathlib import Path
from unittest.mock import patch

import torch
from detectron2.utils import comm

from iou_d2.cli.main import main
from iou_d2.data import loaders
from iou_d2.engine.trainer import Trainer


def recording(trainer, start, end, train=Trainer.train):
    objects = []
    trainer.model.register_forward_pre_hook(
        lambda _, inputs: objects.extend(len(x.get("instances", [])) for x in inputs[0])
    )
    train(trainer, start, end)
    record = {"objects": sum(objects), "parameters": dict(trainer.model.named_parameters())}
    torch.save(record, Path(sys.argv[1]) / f"rank{comm.get_rank()}.pth")


if __name__ == "__main__":
    patch.object(loaders, "_epochs", lambda records, *_, **__: repeat(range(len(records)))).start()
    Trainer.train = recording
    sys.exit(main(["train", *sys.argv[2:]]))
