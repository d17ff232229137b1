name: Wheels

on:
  workflow_dispatch:
  pull_request:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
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
