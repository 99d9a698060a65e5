name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  lint:
    runs-on: ubuntu-latest
    timeout-minutes: 15
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
          cache: pip
      - run: python -m pip install -e ".[dev]"
      - run: pre-commit run --all-files --show-diff-on-failure

  test:
    strategy:
      fail-fast: false
      matrix:
        include:
          - { os: ubuntu-latest, python: "3.10" }
          - { os: ubuntu-latest, python: "3.12" }
          - { os: windows-latest, python: "3.12" }
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
          cache: pip
      - run: python -m pip install -e ".[dev]"
      - run: python -m pytest -n auto
      - if: runner.os == 'Linux'
        run: python -m pytest -n auto -m "(slow or network) and not gpu and not wine and not torch"
      - if: runner.os == 'Linux' && matrix.python == '3.12'
        run: python -m pip install -e ".[torch]" && python -m pytest -n auto -m "torch and not gpu"
      - name: Run the wheel outside the checkout
        run: |
          python -m pip wheel --no-deps -w "$RUNNER_TEMP" .
          cd "$RUNNER_TEMP"
          python -m pip install --force-reinstall --no-deps ./*.whl
          python -m pipeline model=yolov5 precision=fp16
