"""Frozen: every later release must pass this file as it is.

It resumes from index.tar.gz, a checkpoint of step 12 that has `training/index` and all three kinds
of row in `regroup/ledger`. Three ranks wrote that, so two ranks need the index to cut its DTensors:

    regroup run -n 3 --checkpoint-dir saved --checkpoint-keep 1 --spike-factor 1000 -- \\
        python index_trainer.py make
"""

import os
import sys

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

import regroup.torch.checkpoint
from regroup.torch import Training

MICROBATCHES, SAVED_STEP, LAST_STEP = 6, 12, 20
SKIPPED, BAD_STEP = [3, 4, 9], 15
is_making = sys.argv[1:] == ["make"]
x = torch.linspace(-1, 1, LAST_STEP * MICROBATCHES * 2).view(-1, 2)


def make_model():
    model = torch.nn.Linear(2, 5)
    torch.nn.init.zeros_(model.weight), torch.nn.init.zeros_(model.bias)
    return model


def make_optimizer(model):
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5)


def loss_of(model, inputs):
    return (model(inputs) - inputs[:, :1] * torch.arange(5) - 1).square().mean()


def check_against_pytorch(weights, last_step):
    model = make_model()
    optimizer = make_optimizer(model)
    for number, inputs in enumerate(x.split(MICROBATCHES)[:last_step], 1):
        if number not in (*SKIPPED, BAD_STEP):
            optimizer.zero_grad()
            loss_of(model, inputs).backward()
            optimizer.step()
    torch.testing.assert_close(dict(weights), dict(model.state_dict()), atol=1e-5, rtol=0)


if not is_making:
    check_against_pytorch(regroup.torch.checkpoint.load("saved", step=SAVED_STEP), SAVED_STEP)

dist.init_process_group("regroup")
training = Training(microbatches=MICROBATCHES)
model = fully_shard(make_model())
optimizer = make_optimizer(model)
training.protect(model, optimizer)
must_roll_back = is_making and dist.get_rank() == 0


def train(step):
    global must_roll_back
    # After the resume, only the ledger knows of the skipped steps and the bad microbatches.
    assert is_making or step.number > SAVED_STEP
    if step.number == 2 and must_roll_back:
        must_roll_back = False
        bad = (BAD_STEP - 1) * MICROBATCHES, BAD_STEP * MICROBATCHES
        training.job.roll_back(1, "these will be bad", bad)
    if step.number in SKIPPED:
        step.skip("for the ledger")
    optimizer.zero_grad()
    for id in step.microbatches:
        step.backward(loss_of(model, x[id : id + 1]))
    optimizer.step()


def check():
    assert training.job.skipped_steps == [*SKIPPED, BAD_STEP]
    check_against_pytorch({n: p.full_tensor() for n, p in model.named_parameters()}, LAST_STEP)


training.run(SAVED_STEP if is_making else LAST_STEP, train)
if not is_making:
    assert training.once(check)
    os.write(1, b"passed\n")
