"""Trains or evaluates a detector."""

import argparse
from functools import partial
from pathlib import Path

from ..errors import UserError
from ..method_table import describe
from .console import guarded


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--config-file",
        metavar="FILE",
        help="a packaged name, a run's config.yaml, or a Detectron2 config",
    )
    add("--methods", action="append", default=[], help="comma-separated, such as cascade,iou_net")
    add("--list-methods", action="store_true", help="describe the methods and exit")
    add("--resume", action="store_true", help="continue the run in train.output_dir")
    add("--eval-only", action="store_true", help="evaluate train.init_checkpoint")
    add("--num-gpus", type=int, default=1, help="processes a machine; CPU ones without a GPU")
    add("--num-machines", type=int, default=1)
    add("--machine-rank", type=int, default=0)
    add("--dist-url", default="auto", help="tcp://HOST:PORT of the first machine")
    add(
        "overrides",
        nargs="*",
        metavar="key=value",
        help="config settings, such as train.max_iter=500",
    )


def run(args: argparse.Namespace) -> int:
    if args.list_methods:
        print(describe())
        return 0
    if not args.config_file:
        raise UserError("--config-file is needed, such as configs/small/faster_rcnn_R_18_FPN.py")
    from ..engine.launch import launch

    return launch(
        partial(guarded, partial(_run_in_each_process, args)),
        per_machine=args.num_gpus,
        machines=args.num_machines,
        machine_rank=args.machine_rank,
        url=args.dist_url,
    )


def _run_in_each_process(args: argparse.Namespace) -> None:
    from ..config import load_config
    from ..engine.run_folder import RunFolder
    from ..engine.runs import run_evaluation, run_training

    overrides = args.overrides
    beside = RunFolder(Path(args.config_file).parent)
    if args.eval_only and Path(args.config_file) == beside.config and beside.has_weights():
        # A run's config names the weights that it started from, not those that it made.
        overrides = [f"train.init_checkpoint={beside.final}", *overrides]
    cfg = load_config(args.config_file, ",".join(args.methods), overrides)
    if not args.eval_only:
        run_training(cfg, args.resume)
        return
    if args.resume:
        latest = RunFolder(cfg.train.output_dir).latest()
        if latest is None:
            raise UserError(f"there is no checkpoint to evaluate in {cfg.train.output_dir}")
        cfg.train.init_checkpoint = latest.source
    run_evaluation(cfg)
