import hashlib
import json
import os
import re
import subprocess
from pathlib import Path

DEVICE = os.environ.get("TEST_DEVICE", "cpu")
if DEVICE == "cuda":
    import torch

    # Copy the script's settings and do not run under it, since each spawned rank needs its own.
    on_one_card = Path(__file__).resolve().parents[2] / "gpu/on_one_card"
    settings = subprocess.check_output([on_one_card, "/usr/bin/env"], env={}, text=True)
    os.environ.update(re.findall(r"^(NCCL_\w+|LOCAL_RANK)=(.*)", settings, re.MULTILINE))
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    torch.use_deterministic_algorithms(True)


def report(**values):
    Path(f"{os.getpid()}.json").write_text(json.dumps(values))


def digest(*values):
    """A hash of the bits of tensors, and of the text of anything else, at any depth."""
    import torch

    total = hashlib.sha256()

    def add(value):
        if isinstance(value, torch.Tensor):
            total.update(value.detach().cpu().reshape(-1).view(torch.uint8).numpy().tobytes())
        elif isinstance(value, dict):
            add(sorted(value.items(), key=lambda item: str(item[0])))
        elif isinstance(value, list | tuple):
            for item in value:
                add(item)
        else:
            total.update(repr(value).encode())

    add(values)
    return total.hexdigest()[:16]
