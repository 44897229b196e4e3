"""What the tests of training loops share: a small model, its data, and ways to run it."""

import forked_jobs
import torch
import torch.distributed as dist
from torch import nn

from regroup.torch import Training

SAVING = {"REGROUP_CHECKPOINT_DIR": "saved", "REGROUP_CHECKPOINT_EVERY": 1}


def start(microbatches=None):
    dist.init_process_group("regroup")
    return Training(microbatches)


def make_net():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 1))


def adam(parameters):
    return torch.optim.Adam(parameters, lr=0.02, eps=1e-3)


def samples(id):
    return torch.randn(4, 3, generator=torch.Generator().manual_seed(id))


def loss_of(model, id):
    x = samples(id)
    return (model(x) - x.prod(1, keepdim=True)).square().mean()


def ordinary_step(model, *optimizers):
    def train(step):
        for id in step.microbatches:
            step.backward(loss_of(model, id))
        for each in optimizers:
            each.step()
        model.zero_grad()

    return train


def train_alone(net, optimizers, steps, microbatches):
    """Trains those steps in this process, with plain PyTorch."""
    for number in steps:
        for id in range((number - 1) * microbatches, number * microbatches):
            (loss_of(net, id) / microbatches).backward()
        for each in optimizers:
            each.step()
        net.zero_grad()
    return net


def weights(model):
    return [each.detach().clone() for each in model.parameters()]


def shards(model):
    """This rank's part of each parameter."""
    return [
        getattr(each, "to_local", each.detach)().detach().clone() for each in model.parameters()
    ]


def finish(folder, program, *launch, **settings):
    """Runs a job to its end, through all of its faults."""
    outcome = forked_jobs.run(folder, program, forked_jobs.Launch(*launch, **settings))
    print(outcome.log)
    assert (outcome.status, outcome.unfired) == (0, []) and outcome.results
    # When a loader's worker ends early, Python's finalizers race with its queue's thread, and may
    # print a traceback.
    tidying = outcome.log.count("in _run_finalizers")
    assert outcome.log.count("Traceback") <= tidying and not outcome.has_damage
    return outcome


def replaced(folder, program, world, *faults, **variables):
    """Runs a job in which every lost worker is replaced, so that its size never changes."""
    settings = {
        "strategies": forked_jobs.FIXED_SIZE,
        "restarts": len(faults),
        "variables": variables,
    }
    outcome = finish(folder, program, world, list(faults), **settings)
    assert len(outcome.results) == world
    return outcome


def refusal(folder, program, *launch, **settings):
    """Runs a job that must fail with a UsageError, and returns its log."""
    outcome = forked_jobs.run(folder, program, forked_jobs.Launch(*launch, **settings))
    print(outcome.log)
    assert outcome.status != 0 and "UsageError" in outcome.log
    return outcome.log


def assert_all_close(outcome, wanted, atol=1e-5):
    for result in outcome.results:
        torch.testing.assert_close(result, wanted, atol=atol, rtol=0)
