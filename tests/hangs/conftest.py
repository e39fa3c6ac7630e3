import shutil
from pathlib import Path

import pytest

SUITE = Path(__file__).parent / "suite"


@pytest.fixture
def project(project):
    for path in SUITE.glob("*.py"):
        shutil.copy(path, project.root)
    return project


@pytest.fixture
def line():
    """`file:line` of the line of bank.py that has a comment."""
    lines = (SUITE / "bank.py").read_text().splitlines()
    return lambda comment: next(f"bank.py:{n}" for n, text in enumerate(lines, 1) if f"# {comment}" in text)
