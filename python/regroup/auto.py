"""Makes Regroup the back end, and protects the training framework that the script uses.

Import it before the script makes its trainer. `regroup run --auto SCRIPT` does that, by running
`python -m regroup.auto SCRIPT`.
"""

import importlib
import os
import runpy
import sys
from typing import Any

from regroup._imports import watch, when_imported

# For each module that a script may import, the adapter in `regroup.torch.trainers`.
_ADAPTERS = {
    "transformers.trainer": "transformers",
    "lightning.pytorch": "lightning",
    "pytorch_lightning": "lightning",
    "megatron.training.training": "megatron",
}


def _take_over_pytorch(_: object) -> None:
    from regroup.torch.backend._registration import replace_all_backends
    from regroup.torch.trainers._loop import warn_at_first_unprotected_step

    replace_all_backends()
    warn_at_first_unprotected_step()


def _install_adapter(module: Any) -> None:
    importlib.import_module(f"regroup.torch.trainers.{_ADAPTERS[module.__name__]}").install(module)


def _run(arguments: list[str]) -> None:
    """Runs a script, `-m MODULE` or `-c CODE` as the interpreter would."""
    if len(arguments) < (2 if arguments[:1] in (["-m"], ["-c"]) else 1):
        sys.exit("usage: python -m regroup.auto {SCRIPT | -m MODULE | -c CODE} [ARGUMENT...]")
    importlib.import_module("regroup.auto")  # This copy of the module is `__main__`.
    if arguments[0] == "-m":
        sys.argv = arguments[1:]
        runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
    elif arguments[0] == "-c":
        sys.argv = ["-c", *arguments[2:]]
        exec(arguments[1], {"__name__": "__main__"})  # noqa: S102
    else:
        sys.argv, sys.path[0] = arguments, os.path.dirname(os.path.realpath(arguments[0]))
        runpy.run_path(arguments[0], run_name="__main__")


if __name__ == "__main__":
    _run(sys.argv[1:])
else:
    # A script may set variables for PyTorch before it imports that, so this waits for the import.
    when_imported("torch", _take_over_pytorch)
    watch("accelerate.accelerator")  # It may be what imports PyTorch.
    for _name in _ADAPTERS:
        when_imported(_name, _install_adapter)
