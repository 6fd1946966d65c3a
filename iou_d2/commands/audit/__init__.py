"""Finds the faults of a data set's labels. Nothing is judged by a model that trained on it."""

from .job import audit

__all__ = ["audit"]
