name: kvpress-python-tests
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.11
  - pytorch=2.13.0=cpu_mkl*
  - pytest=9
  - mypy=2.3
  - pip
