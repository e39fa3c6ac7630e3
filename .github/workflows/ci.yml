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
    timeout-minutes: 20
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
