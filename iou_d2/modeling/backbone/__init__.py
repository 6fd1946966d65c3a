"""Backbones, and the balanced pyramid that any of them can take."""
