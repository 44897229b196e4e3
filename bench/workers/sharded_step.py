"""FSDP2 on a flat mesh, for ever. It prints a line as each step begins.

On Gloo it saves with `torch.distributed.checkpoint` after its second step, and loads that when
torchrun has started it again.
"""

import argparse
import itertools
import json
import os
import time
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

_WIDTH = 2048


def make_model(layers: int) -> torch.nn.Module:
    """Each rank initialises only its own shards, which is the fastest start for both systems."""
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    with torch.device("meta"):
        model = torch.nn.Sequential(*(torch.nn.Linear(_WIDTH, _WIDTH) for _ in range(layers)))
    for module in (*model, model):
        fully_shard(module, mesh=mesh)
    model.to_empty(device="cpu")
    for parameter in model.parameters():
        shard: Any = parameter.detach()
        shard.to_local().uniform_(-0.04, 0.04)
    return model


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("backend", choices=["regroup", "gloo"])
    parser.add_argument("layers", type=int)
    options = parser.parse_args()
    if options.backend == "regroup":
        from regroup.torch import Training

        dist.init_process_group("regroup")
        training = Training()
    else:
        # torchrun's store outlives a restart, so each attempt needs keys of its own.
        store, rank, size = next(dist.rendezvous("env://"))
        store = dist.PrefixStore(os.environ["TORCHELASTIC_RESTART_COUNT"], store)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=size)
    model = make_model(options.layers)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)

    def train(number: int) -> None:
        line = {"begin": number, "rank": dist.get_rank(), "pid": os.getpid()}
        print(json.dumps(line | {"time": time.monotonic()}) + "\n", end="", flush=True)
        model(torch.randn(4, _WIDTH)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    if options.backend == "regroup":
        training.protect(model, optimizer)
        training.run(10**9, lambda step: train(step.number))

    def state() -> dict[str, Any]:
        return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer)))

    is_saved = Path("saved/.metadata").exists()
    if is_saved:
        dcp.load(saved := state(), checkpoint_id="saved")
        set_state_dict(
            model, optimizer, model_state_dict=saved["model"], optim_state_dict=saved["optimizer"]
        )
    for number in itertools.count(3 if is_saved else 1):
        train(number)
        if number == 2:
            dcp.save(state(), checkpoint_id="saved")


if __name__ == "__main__":
    main()
