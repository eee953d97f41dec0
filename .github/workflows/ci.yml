name: CI

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "17 4 * * 1"
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.event_name }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.15"
      - uses: actions/setup-python@v6
        with:
          python-version-file: .python-version
      - name: Lint, build for the CPU and CUDA, and test
        run: .ci/run

  other-torch:
    if: github.event_name == 'schedule' || github.event_name == 'workflow_dispatch'
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        include:
          - name: oldest
            python: "3.12"
            torch: '"torch==2.11.*" torchvision'
          - name: pre-release
            python: "3.14"
            torch: --pre torch torchvision --index-url https://download.pytorch.org/whl/nightly/cu130
    name: torch (${{ matrix.name }})
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - name: Install this torch first, so that the other packages keep it
        run: |
          make .venv/.base
          .venv/bin/python -m pip install --no-cache-dir ${{ matrix.torch }}
      - run: make test-all
        env:
          TORCH_CUDA_ARCH_LIST: 9.0+PTX

  wheel:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version-file: .python-version
      - name: Build the sdist, and the wheel from it
        run: |
          python -m pip install --no-cache-dir build
          PIP_NO_CACHE_DIR=1 python -m build
      - name: Check that the installed wheel runs its native kernels
        working-directory: ${{ runner.temp }}
        run: |
          python -m pip install --no-cache-dir "$GITHUB_WORKSPACE"/dist/*.whl
          python -m activations_cuda info
          python -c "import torch, activations_cuda as ac; assert ac.backend_for(torch.ones(1)) == 'native'"
      - uses: actions/upload-artifact@v4
        with:
          name: distributions
          path: dist/
          if-no-files-found: error
