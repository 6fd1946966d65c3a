"""`iou-d2 COMMAND ...`"""

import argparse
import sys
from collections.abc import Sequence

from . import audit, calibrate, compare, demo, export, predict, refine, report, tighten, train
from .console import guarded
from .startup import import_for_prediction

COMMANDS = {
    "train": train,
    "predict": predict,
    "calibrate": calibrate,
    "refine": refine,
    "audit": audit,
    "tighten": tighten,
    "report": report,
    "export": export,
    "compare": compare,
    "demo": demo,
}


def main(argv: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if argv is None else argv)
    summaries = "\n".join(f"  {name:<11}{module.__doc__}" for name, module in COMMANDS.items())
    chooser = argparse.ArgumentParser(
        "iou-d2",
        usage="iou-d2 COMMAND [--help] ...",
        description=f"Tight boxes for Detectron2.\n\n{summaries}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    chooser.add_argument("command", choices=COMMANDS, metavar="COMMAND", help=argparse.SUPPRESS)
    name = chooser.parse_args(arguments[:1]).command
    return run_command(name, arguments[1:], f"iou-d2 {name}", owns_process=argv is None)


def run_command(
    name: str, arguments: Sequence[str], program: str, owns_process: bool = False
) -> int:
    command = COMMANDS[name]
    parser = argparse.ArgumentParser(program, description=command.__doc__)
    command.add_arguments(parser)
    # Flags may come after overrides, which argparse's subcommands do not allow.
    args = parser.parse_intermixed_args(arguments)

    def run() -> int | None:
        if owns_process and name == "predict":
            import_for_prediction()
        return command.run(args)

    return guarded(run)
