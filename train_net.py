#!/usr/bin/env python
"""Trains or evaluates a detector. The same as `iou-d2 train`."""

import sys

from iou_d2.cli.main import run_command

if __name__ == "__main__":
    sys.exit(run_command("train", sys.argv[1:], "train_net.py"))
