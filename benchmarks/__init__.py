"""Timings beside the peers. Run `python -m benchmarks --help`."""
