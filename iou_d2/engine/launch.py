"""Starts one process a GPU, or joins those that `torchrun` started. On CPUs, uses gloo."""

import os
import signal
import socket
from collections.abc import Callable
from contextlib import suppress

import torch
from detectron2.engine.launch import DEFAULT_TIMEOUT
from detectron2.utils import comm
from torch import distributed

from ..errors import UserError


def is_alone(per_machine: int, machines: int) -> bool:
    return per_machine == machines == 1 and not _under_torchrun()


def _under_torchrun() -> bool:
    return "WORLD_SIZE" in os.environ and "LOCAL_RANK" in os.environ


def launch(
    job: Callable[[], int],
    *,
    per_machine: int,
    machines: int,
    machine_rank: int,
    url: str,
    on_gpu: bool,
) -> int:
    """Runs `job`, which must be picklable, in every process. Returns an exit status."""
    if _under_torchrun():
        per_machine = int(os.environ["LOCAL_WORLD_SIZE"])
        machines = int(os.environ["WORLD_SIZE"]) // per_machine
        machine_rank = int(os.environ["RANK"]) // per_machine
        return _join(
            int(os.environ["LOCAL_RANK"]),
            job,
            per_machine,
            machines,
            machine_rank,
            "env://",
            on_gpu,
        )
    if per_machine < 1 or not 0 <= machine_rank < machines:
        raise UserError("--num-gpus must be at least 1, and --machine-rank below --num-machines")
    if on_gpu and torch.cuda.device_count() < per_machine:
        raise UserError(f"--num-gpus is {per_machine}, but there are {torch.cuda.device_count()}")
    if url == "auto":
        if machines > 1:
            raise UserError("several machines need --dist-url tcp://HOST:PORT of the first")
        with socket.create_server(("127.0.0.1", 0)) as probe:
            url = f"tcp://127.0.0.1:{probe.getsockname()[1]}"

    arguments = (job, per_machine, machines, machine_rank, url, on_gpu)
    workers = torch.multiprocessing.spawn(_spawned, arguments, nprocs=per_machine, join=False)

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


def _spawned(local_rank: int, job: Callable[[], int], per_machine: int, *rest: object) -> None:
    torch.set_num_threads(max(1, torch.get_num_threads() // per_machine))
    raise SystemExit(_join(local_rank, job, per_machine, *rest))  # type: ignore[arg-type]


def _join(
    local_rank: int,
    job: Callable[[], int],
    per_machine: int,
    machines: int,
    machine_rank: int,
    url: str,
    on_gpu: bool,
) -> int:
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
