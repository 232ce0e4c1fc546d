#!/usr/bin/env python3
"""Install this checkout into .venv, then run the example, the tests or the linters. It needs only Python.

python3 scripts/quickstart.py example | test | lint  [more arguments for tnsim or pytest]
"""

import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
TOOLS = ROOT / ".venv" / ("Scripts" if os.name == "nt" else "bin")


def call(tool: str, *arguments: str) -> None:
    if status := subprocess.run([TOOLS / tool, *arguments], cwd=ROOT).returncode:
        sys.exit(status)


def main() -> None:
    task, *more = sys.argv[1:] or [""]
    if task not in ("example", "test", "lint"):
        sys.exit(__doc__)
    if sys.version_info < (3, 14):  # noqa: UP036
        sys.exit("tnsim needs Python 3.14 or later.")
    if not any(TOOLS.glob("pip*")):
        venv.create(TOOLS.parent, with_pip=True)
    call("python", "-m", "pip", "install", "--quiet", "--editable", "." if task == "example" else f".[{task}]")
    if task == "example":
        call("tnsim", "run", "configs/hexagonal_heisenberg.yaml", *more)
    elif task == "test":
        call("pytest", "-q", "-n", "2", *more)
    else:
        call("ruff", "check", ".")
        call("ruff", "format", "--check", ".")
        call("mypy")
        call("lint-imports")


if __name__ == "__main__":
    main()
