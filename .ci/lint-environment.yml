name: kvpress-lint
channels:
  - conda-forge
  - nodefaults
dependencies:
  - clang-tools=22.1
  - clang-22=22.1
  - ruff=0.16
  - mypy=2.3
  - shellcheck=0.11
  - python=3.11
  - pytest
  - pybind11=3
  - numpy
  - safetensors
  - pytorch=2.13.0=cpu_mkl*
