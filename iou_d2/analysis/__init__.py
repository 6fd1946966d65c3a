"""Measurements of trained models: the report, the comparison of methods and the demo."""
