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
    timeout-minutes: 50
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
      - name: Say what this GPU cannot show
        if: ${{ runner.os == 'macOS' }}
        run: >-
          echo 'This runner has a virtual GPU, reported to lack `simdgroup_matrix`. A kernel that needs it,
          such as `tree_attention`, may fail here and work on a Mac. No timing below is that of a Mac.'
          >>"$GITHUB_STEP_SUMMARY"
      # Each of these three runs even if an earlier one has failed.
      - name: Check the kernels
        if: ${{ !cancelled() && runner.os == 'macOS' }}
        timeout-minutes: 10
        run: .github/summarize uv run dflash2 doctor
      - name: Time the small pair
        if: ${{ !cancelled() && runner.os == 'macOS' }}
        timeout-minutes: 10
        run: >-
          .github/summarize uv run dflash2 bench
          --tasks code chat --limit 1 --sampling greedy --max-tokens 64
      - if: ${{ !cancelled() }}
        run: .ci/run
