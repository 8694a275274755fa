name: CI

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: .ci/run
        env:
          # torch without CUDA's libraries, which would fill the runner's disk
          PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
      - run: >-
          echo "::notice::FEWBITS_TEST_DATA is not set here, so the tests on WikiText-2 and on
          recorded tensor cores were skipped, as were those that need a GPU. See docs/development.md."

  slow:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      # This is `make stress` without its largest tensor, for which a runner has too little memory.
      - run: make install && .venv/bin/pytest -n auto -m slow
        env:
          PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu

  instruction-sets:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - run: sudo apt-get update && sudo apt-get install -y g++-aarch64-linux-gnu qemu-user libsimde-dev
      - run: make -j4 instruction-sets

  wheels:
    if: startsWith(github.ref, 'refs/tags/') || github.event_name == 'workflow_dispatch'
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, ubuntu-24.04-arm, macos-latest]
    runs-on: ${{ matrix.os }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: pipx run 'cibuildwheel>=3,<4' --output-dir dist
      - if: matrix.os == 'ubuntu-latest'
        run: pipx run build --sdist
      - uses: actions/upload-artifact@v4
        with:
          name: dist-${{ matrix.os }}
          path: dist/*
