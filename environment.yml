# What `make env` takes from conda-forge, beside Detectron2. The rest is in pyproject.toml.
name: iou_d2
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.14
  - pip
  - cxx-compiler
