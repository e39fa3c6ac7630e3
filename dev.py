"""Sets up `.venv` on first use, and runs an example or the tests in it. It needs only Python 3.11 or later.

python3 dev.py example [PYTEST OPTIONS]
python3 dev.py live [--page FILE.html]
python3 dev.py test [PYTEST OPTIONS]
"""

import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
VENV = ROOT / ".venv"
PYTHON = VENV / ("Scripts" if os.name == "nt" else "bin") / "python"
COMMANDS = {
    "example": (".[example]", ["-m", "pytest", "examples/scheduler", "-q"], ["--leakguard-probe"]),
    "live": (".[example]", ["examples/live/demo.py"], []),
    "test": (".[test]", ["-m", "pytest", "-p", "leakguard", "--leakguard-strict"], ["-n", "auto"]),
}


def main(arguments: list[str]) -> int:
    if sys.version_info < (3, 11):  # noqa: UP036 - whatever `python3` is runs this
        sys.exit("leakguard needs Python 3.11 or later")
    if not arguments or arguments[0] not in COMMANDS:
        sys.exit(__doc__)
    extras, always, by_default = COMMANDS[arguments[0]]
    stamp, wanted = VENV / f"{arguments[0]}.installed", (ROOT / "pyproject.toml").read_bytes()
    if not stamp.exists() or stamp.read_bytes() != wanted:
        print(f"Installing {extras} into {VENV.name} ...", flush=True)
        venv.create(VENV, with_pip=True, symlinks=os.name != "nt")
        if status := subprocess.call([PYTHON, "-m", "pip", "install", "--quiet", "--editable", extras], cwd=ROOT):
            return status
        stamp.write_bytes(wanted)
    return subprocess.call([PYTHON, *always, *(arguments[1:] or by_default)], cwd=ROOT)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
