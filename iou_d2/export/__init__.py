"""A trained run as one ONNX file of standard operators."""
