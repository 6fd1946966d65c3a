"""A trained run as one ONNX file of standard operators."""

import os

# ONNX Runtime runs here only to check and calibrate, and need not report that to its makers.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
