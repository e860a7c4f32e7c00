name: Tests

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
        os: [ubuntu-24.04, ubuntu-24.04-arm, macos-15]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - if: runner.os == 'Linux'
        run: |
          sudo apt-get update
          sudo apt-get install -y libgtest-dev libsqlite3-dev libxxhash-dev nlohmann-json3-dev redis-server
      - if: runner.os == 'macOS'
        run: brew install googletest nlohmann-json redis xxhash
      - run: make test

  hosts:
    strategy:
      fail-fast: false
      matrix:
        host: [static, arm, drop-in]
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: |
          sudo apt-get update
          sudo apt-get install -y clang g++-aarch64-linux-gnu googletest libsqlite3-dev libxxhash-dev nlohmann-json3-dev qemu-user
      - run: make build && .ci/hosts ${{ matrix.host }}

  reference:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: sudo apt-get update && sudo apt-get install -y doxygen
      - run: make reference
      - uses: actions/upload-artifact@v4
        with:
          name: reference
          path: build/reference
