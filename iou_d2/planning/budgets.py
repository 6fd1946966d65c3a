"""What the default recipe may spend on each kind of device."""

from typing import NamedTuple

import torch


class Hardware(NamedTuple):
    device: torch.device
    processes: int = 1  # on all machines
    cores: int = 1  # for each process


class Budget(NamedTuple):
    sizes: tuple[int, int]  # the usual range of an image's shorter side
    mosaic: int  # its side
    batch: int  # for each process
    steps: tuple[int, int]


# A quarter of an hour on one recent core at most. The GPU's figures have never run on one.
_CPU = Budget(sizes=(320, 640), mosaic=352, batch=4, steps=(400, 1700))
_GPU = Budget(sizes=(512, 1024), mosaic=640, batch=16, steps=(1000, 60000))


def budget_for(device: torch.device) -> Budget:
    return _CPU if device.type == "cpu" else _GPU
