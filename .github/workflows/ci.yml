name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  nox:
    name: ${{ matrix.session }}
    runs-on: ubuntu-latest
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        include:
          - { session: lint, python: "3.11" }
          - { session: install, python: "3.11" }
          - { session: oldest, python: "3.11" }
          - { session: tests(3.11), python: "3.11" }
          - { session: tests(3.12), python: "3.12" }
          - { session: tests(3.13), python: "3.13" }
          - { session: tests(3.14), python: "3.14" }
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: pip install nox
      - run: nox --sessions "${{ matrix.session }}"

  # The tests need POSIX tools, so Windows gets only the example.
  other-systems:
    name: ${{ matrix.os }}
    runs-on: ${{ matrix.os }}
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        include:
          - { os: macos-latest, command: test }
          - { os: windows-latest, command: example }
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.13"
      - run: python dev.py ${{ matrix.command }}
