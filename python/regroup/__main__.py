"""Runs the native `regroup` program, which the wheel installs inside this package."""

import os
import sys
from pathlib import Path


def main() -> None:
    # A bare script then runs in the environment that Regroup is installed in, as under torchrun.
    os.environ.setdefault("PYTHON_EXEC", sys.executable)
    os.execv(Path(__file__).parent / "bin" / "regroup", ["regroup", *sys.argv[1:]])


if __name__ == "__main__":
    main()
