"""Trains or evaluates a detector."""

import argparse
from functools import partial
from pathlib import Path
from typing import Any

from ..errors import UserError
from .console import guarded, import_all
from .run_arguments import add_import_argument, add_trust_argument


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--config-file",
        metavar="FILE",
        default="auto.py",
        help="a packaged name, a run's config.yaml, or a Detectron2 config (default: auto.py)",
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
        help="config settings, such as data.path=DIR; for a YACS file also KEY VALUE",
    )
    add_import_argument(parser)
    add_trust_argument(parser)


def run(args: argparse.Namespace) -> int:
    if args.list_methods:
        from ..methods.registry import describe

        import_all(args.imports)
        print(describe())
        return 0
    from ..devices import choose_device
    from ..engine.launch import Cluster, is_alone, launch

    if is_alone(args.num_gpus, args.num_machines):
        return _run_in_each_process(args)
    on_gpu = choose_device(_config(args).train.device).type == "cuda"
    cluster = Cluster(args.num_gpus, args.num_machines, args.machine_rank, args.dist_url, on_gpu)
    return launch(partial(guarded, partial(_run_in_each_process, args)), cluster)


def _config(args: argparse.Namespace) -> Any:
    from ..config import load_config
    from ..config.saving import is_saved_config
    from ..engine.run_folder import RunFolder
    from ..lazy import as_literal

    import_all(args.imports)
    cfg = load_config(args.config_file, ",".join(args.methods), args.overrides, args.trust)
    if not args.eval_only:
        return cfg
    path, beside = Path(args.config_file), RunFolder(Path(args.config_file).parent)
    typed = any(
        word.startswith(("train.init_checkpoint=", "MODEL.WEIGHTS")) for word in args.overrides
    )
    is_a_run = is_saved_config(path) or bool(beside.weight_files())
    if args.resume:
        if (latest := RunFolder(cfg.train.output_dir).latest()) is None:
            raise UserError(f"there is no checkpoint to evaluate in {cfg.train.output_dir}")
        cfg.train.init_checkpoint = as_literal(latest.source)
    elif path == beside.config and is_a_run and not typed and not cfg.get("evaluated"):
        # A training's config names the weights that it started from, not those that it made.
        cfg.train.init_checkpoint = as_literal(str(beside.final))
    return cfg


def _run_in_each_process(args: argparse.Namespace) -> int:
    from ..engine.training import advising_after_interrupts, run_training
    from ..engine.validation import run_evaluation

    cfg = _config(args)
    if args.eval_only:
        run_evaluation(cfg)
        return 0
    with advising_after_interrupts("To continue, run the same command with --resume."):
        metrics = run_training(cfg, args.resume)
    if metrics and cfg.train.report and "backbone" in cfg.model:
        from ..analysis.report import report_on_training

        report_on_training(cfg)
    return 0
