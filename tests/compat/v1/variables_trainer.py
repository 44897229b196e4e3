"""Frozen: every later release must pass this file as it is.

It resumes from variables.tar.gz, a checkpoint of step 12 with a counter, a best loss that only rank 0
has, and attributes of a module. The last update has changed the counter and one attribute.

    regroup run -n 3 --checkpoint-dir saved --checkpoint-every 12 -- python variables_trainer.py
"""

import os

import torch
import torch.distributed as dist

from regroup.torch import Training

dist.init_process_group("regroup")
training = Training()
model = torch.nn.Linear(2, 1)
model.gain, model.owner = 1.0, "nobody"
training.protect(model)
steps, best = 0, float("inf")


def train(step):
    global steps, best
    if step.number == 1:
        model.owner = f"rank {dist.get_rank()}"
    if dist.get_rank() == 0:
        best = min(best, abs(step.number - 4.5))
    step.commit()
    model.gain /= 2
    steps += 1


training.run(20, train)
assert (steps, model.gain, model.owner) == (20, 2**-20, f"rank {dist.get_rank()}")
assert best == (0.5 if dist.get_rank() == 0 else float("inf"))
os.write(1, b"passed\n")
