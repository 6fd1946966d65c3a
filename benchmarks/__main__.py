"""Times each interface beside its peer, and marks the targets that are missed."""

import argparse
from importlib import import_module
from pathlib import Path

import torch

CPU_SUITES = [
    *("pooling", "suppression", "libra_pisa", "detector", "scoring"),
    *("readers", "interfaces", "recipe", "commands", "export"),
]

if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument(
        "suites", nargs="*", help=f"from {', '.join(CPU_SUITES)} (the default) and gpu"
    )
    parser.add_argument(
        "--mmdet-python", metavar="PATH", help="a Python that has MMDetection and MMCV"
    )
    parser.add_argument(
        "--run",
        type=Path,
        help="a small Faster R-CNN with zoom, and its data (default: trains one on shapes)",
    )
    parser.add_argument("--default-run", type=Path, help="the same for the default recipe")
    args = parser.parse_args()
    if unknown := set(args.suites) - {*CPU_SUITES, "gpu"}:
        parser.error(f"unknown suite: {', '.join(unknown)}")
    print(f"PyTorch {torch.__version__}, {torch.get_num_threads()} threads")
    for suite in args.suites or CPU_SUITES:
        torch.manual_seed(0)
        import_module(f"benchmarks.{suite}").run(args)
