# The CPU environment that `make env` creates in .conda/. environment-gpu.yml is for a GPU.
name: iou_d2
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.12
  - detectron2=0.6=cpu*
  - pytorch=2.10
  - torchvision
  - py-opencv=*=headless*
  - pycocotools
  - matplotlib-base
  - tensorboard
  - timm
  - huggingface_hub
  - filelock
  - safetensors
  - tqdm
  # Export
  - onnx
  - onnxruntime
  # Building the extension
  - cxx-compiler
  - ninja
  - pip
  # Checks
  - pytest
  - pytest-xdist
  - ruff
  - mypy
