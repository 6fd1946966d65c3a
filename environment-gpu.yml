# The GPU environment that `make gpu-env` creates in .conda-gpu/. It needs a driver for CUDA 12.
name: iou_d2_gpu
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python>=3.11
  - detectron2=0.6=cuda*
  - pytorch >=2.10 cuda*
  - cuda-version=12.9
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
  - cuda-nvcc
  - cuda-cudart-dev
  - ninja
  - pip
  # Checks
  - pytest
  - ruff
  - mypy
  - cuda-sanitizer-api
