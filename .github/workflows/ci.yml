name: CI

on:
  push:
    branches: [main]
  pull_request:

jobs:
  check:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        # The commands of .ci/run that need no GPU or simulator.
        # Each PyTorch has a runner of its own, for the disk space.
        command:
          - make lint test
          - make test TORCH=oldest
          - make test TORCH=newest
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: ${{ matrix.command }}
