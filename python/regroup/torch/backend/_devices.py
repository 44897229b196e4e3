"""What the core must know about this process's CUDA device before it joins the job."""

import os
import warnings

import torch

from regroup import Options, _core


def prepare(options: Options) -> None:
    """Starts no CUDA context, since the script may have yet to choose its device."""
    count, local = torch.cuda.device_count(), os.environ.get("LOCAL_RANK", "").strip()
    if count == 0:
        return
    _core.set_cache_release(torch.cuda.empty_cache)
    if not local.isdecimal():
        return
    if int(local) < count:
        # A restarted worker gets the same name, so the job can keep it off a broken device.
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        name = visible.split(",")[int(local)].strip() if visible else local
        options.device = options.device or f"cuda:{name}"
    elif options.rank is None:
        warnings.warn(
            f"this spare has LOCAL_RANK {local}, but the CUDA devices are 0 to {count - 1}. If it "
            "needs a device of its own, it will fail when it is given a rank; use a spare node",
            stacklevel=1,
        )


def close() -> None:
    _core.set_cache_release(None)
