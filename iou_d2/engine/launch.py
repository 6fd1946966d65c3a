"""Starts one process a GPU, or joins those that `torchrun` started. On CPUs, uses gloo."""

import os
import signal
import socket
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import torch
from detectron2.engine.launch import DEFAULT_TIMEOUT
from detectron2.utils import comm
from torch import distributed

from ..errors import UserError


def is_alone(per_machine: int, machines: int) -> bool:
    return per_machine == machines == 1 and not _under_torchrun()


def _under_torchrun() -> bool:
    return "WORLD_SIZE" in os.environ and "LOCAL_RANK" in os.environ


class Cluster(NamedTuple):
    per_machine: int
    machines: int
    machine_rank: int
    url: str
    on_gpu: bool


def launch(job: Callable[[], int], cluster: Cluster) -> int:
    """Runs `job`, which must be picklable, in every process. Returns an exit status."""
    if _under_torchrun():
        count = int(os.environ["LOCAL_WORLD_SIZE"])
        machines, rank = (int(os.environ[name]) // count for name in ("WORLD_SIZE", "RANK"))
        cluster = Cluster(count, machines, rank, "env://", cluster.on_gpu)
        return _join(int(os.environ["LOCAL_RANK"]), job, cluster)
    count = cluster.per_machine
    if count < 1 or not 0 <= cluster.machine_rank < cluster.machines:
        raise UserError("--num-gpus must be at least 1, and --machine-rank below --num-machines")
    if cluster.on_gpu and torch.cuda.device_count() < count:
        raise UserError(f"--num-gpus is {count}, but there are {torch.cuda.device_count()}")
    if cluster.url == "auto":
        if cluster.machines > 1:
            raise UserError("several machines need --dist-url tcp://HOST:PORT of the first")
        with socket.create_server(("127.0.0.1", 0)) as probe:
            cluster = cluster._replace(url=f"tcp://127.0.0.1:{probe.getsockname()[1]}")

    workers = torch.multiprocessing.spawn(_spawned, (job, cluster), nprocs=count, join=False)

    def pass_on(number: int, _: object) -> None:
        for pid in workers.pids():
            with suppress(ProcessLookupError):
                os.kill(pid, number)

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, pass_on)
    try:
        # The grace lets the main process finish its checkpoint after another has left.
        while not workers.join(grace_period=60):
            pass
    except torch.multiprocessing.ProcessExitedException as error:
        return abs(error.exit_code)
    return 0


def _spawned(local_rank: int, job: Callable[[], int], cluster: Cluster) -> None:
    torch.set_num_threads(max(1, torch.get_num_threads() // cluster.per_machine))
    raise SystemExit(_join(local_rank, job, cluster))


def _join(local_rank: int, job: Callable[[], int], cluster: Cluster) -> int:
    per_machine, machines, machine_rank, url, on_gpu = cluster
    if on_gpu:
        torch.cuda.set_device(local_rank)
    distributed.init_process_group(
        "nccl" if on_gpu else "gloo",
        init_method=url,
        timeout=DEFAULT_TIMEOUT,  # the others wait while the first scores
        world_size=per_machine * machines,
        rank=machine_rank * per_machine + local_rank,
    )
    if hasattr(comm, "create_local_process_group"):
        comm.create_local_process_group(per_machine)
    else:  # Detectron2 0.6
        comm._LOCAL_PROCESS_GROUP, _ = distributed.new_subgroups(
            per_machine, timeout=DEFAULT_TIMEOUT
        )
    try:
        return job()
    finally:
        distributed.destroy_process_group()
