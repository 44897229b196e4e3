"""What the core must know about this process's CUDA device, and how groups are to use it."""

import os
from typing import Any

import torch

from regroup import Group, Options, _core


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
    elif options.rank is None and int(os.environ.get("LOCAL_WORLD_SIZE", "0")) <= count:
        # The workers have a device each, and have taken all. Whether they use them is not yet known.
        options.device = options.device or "none"


def tune(group: Group, options: Any) -> None:
    """Applies a `ProcessGroupNCCL.Options`. Options of other back ends have none of its fields."""
    if not hasattr(options, "is_high_priority_stream"):
        return
    names = ("min_ctas", "max_ctas", "cga_cluster_size")
    # NCCL marks a count that is not set with the least int.
    counts = {name: max(getattr(options.config, name), 0) for name in names}
    group.tune(high_priority=options.is_high_priority_stream, **counts)


def close() -> None:
    _core.set_cache_release(None)
