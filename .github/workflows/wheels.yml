name: Wheels

on:
  workflow_dispatch:
  pull_request:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  windows-wheel:
    # Cross-built and tested under Wine, as in CI.
    runs-on: ubuntu-24.04
    container: debian:12
    timeout-minutes: 30
    steps:
      - run: apt-get update && apt-get install -y bzip2 ca-certificates curl git python3-venv
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: mamba-org/setup-micromamba@v2
      - run: |
          python3 -m venv /tmp/venv && . /tmp/venv/bin/activate && pip install build
          python -m build --sdist && CI= .ci/check-windows dist/*.tar.gz dist
      - uses: actions/upload-artifact@v6
        with:
          name: dist-windows
          path: dist/*.whl

  windows-itself:
    needs: windows-wheel
    runs-on: windows-2025
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.13"
      - uses: actions/download-artifact@v6
        with:
          name: dist-windows
          path: dist/
      - run: python -m pip install "$((Get-Item dist/*.whl).FullName)[test]"
      - run: harness check --backend c_ref --backend quant_int8
      - run: python -P -m pytest -m "slow or not slow" tests/system

  wheel:
    strategy:
      fail-fast: false
      matrix:
        # setup.py compiles for the machine that it runs on, so each wheel needs its own.
        runner: [ubuntu-24.04, ubuntu-24.04-arm, macos-15-intel, macos-15]
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.13"
      - run: python -m pip install "cibuildwheel~=4.4" build
      - name: Build a wheel from the sdist, and try it
        run: python -m build --sdist && python -m cibuildwheel --output-dir dist dist/*.tar.gz
      - uses: actions/upload-artifact@v6
        with:
          name: dist-${{ matrix.runner }}
          path: dist/
