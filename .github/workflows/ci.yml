name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        # macos-15 is Apple Silicon. Where it offers Metal, tests/kernels runs the real kernels.
        os: [ubuntu-24.04, macos-15]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: astral-sh/setup-uv@v6
        with:
          python-version: "3.12"
      - uses: actions/cache@v4
        with:
          path: ~/.cache/huggingface
          key: small-target-${{ matrix.os }}
      - name: Say which kernels the tests will run
        run: uv run python -c "import mlx.core as mx; print('Metal:', mx.metal.is_available(), mx.device_info())"
      - run: .ci/run
