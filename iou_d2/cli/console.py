"""What every command shares: messages, and errors without tracebacks."""

import importlib
import io
import logging
import os
import runpy
import sys
import warnings
from collections.abc import Callable
from functools import cache

from ..errors import UserError, listing


def guarded(command: Callable[[], int | None]) -> int:
    """Runs a command and returns its exit status."""
    _set_up_messages()
    try:
        return command() or 0
    except (UserError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except MemoryError:
        print("error: out of memory", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 130


def raise_for_left_out(failures: list[UserError], total: int) -> None:
    """At the end of a job, once the rest is done and written."""
    if failures:
        causes = listing(failures, limit=len(failures))
        raise UserError(f"{len(failures)} of {total} images were left out:{causes}")


@cache
def _import(name: str) -> None:
    try:
        if name.endswith(".py"):
            runpy.run_path(name)
        else:
            sys.path.append("")
            importlib.import_module(name)
    except Exception as error:  # a module is a program, so it can fail in any way
        raise UserError(f"cannot import {name}: {type(error).__name__}: {error}") from error


def import_all(names: list[str]) -> None:
    for name in names:
        _import(name)


class _OnlyMainProcess(logging.Filter):
    def filter(self, record: logging.LogRecord) -> bool:
        comm = sys.modules.get("detectron2.utils.comm")
        return comm is None or comm.is_main_process()


def _set_up_messages() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for names that the terminal lacks
    handler = logging.StreamHandler(sys.stdout)
    handler.addFilter(_OnlyMainProcess())
    ours = logging.getLogger("iou_d2")
    ours.handlers = [handler]
    ours.setLevel(logging.INFO)
    logging.raiseExceptions = False  # a full disk is reported once, by the write that matters
    # These log the traceback of every exception that passes through them.
    for name in ("detectron2.engine.train_loop", "detectron2.config.instantiate"):
        logging.getLogger(name).disabled = True
    # Unreadable files are reported by name, which OpenCV and FFmpeg would only repeat.
    os.environ.setdefault("OPENCV_LOG_LEVEL", "SILENT")
    os.environ.setdefault("OPENCV_FFMPEG_LOGLEVEL", "-8")
    warnings.filterwarnings("ignore", module="PIL")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    # DDP tells layouts of a 1x1 kernel apart, though they are the same in memory.
    warnings.filterwarnings("ignore", "Grad strides do not match bucket view strides")
