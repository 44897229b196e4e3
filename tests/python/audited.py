"""A trainer with dropout and batch statistics, for the tests and the campaign of wrong arithmetic."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from loops import adam, loss_of, start
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP


def make_net():
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Dropout(0.2), nn.Linear(8, 1)
    )


@dataclass
class Trainer:
    steps: int = 8
    microbatches: int | None = None
    loss: Callable = lambda model, step, id: loss_of(model, id)
    net: Callable = make_net
    first_sample: int = 0

    def __call__(self):
        """Returns the model's state, and what the body has seen before and after its commit point."""
        training, model = start(self.microbatches), DDP(self.net())
        torch.manual_seed(1 + training.job.rank)
        optimizer = adam(model.parameters())
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99999)
        training.protect(model, optimizer, scheduler)
        began, ended = [], []

        def train(step):
            began.append(step.number)
            for id in step.microbatches:
                step.backward(self.loss(model, step, self.first_sample + id))
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
            ended.append(step.number)

        training.run(self.steps, train)
        return {
            "rank": training.job.rank,
            "state": model.module.state_dict(),
            "began": began,
            "ended": ended,
            "skipped": training.job.skipped_steps,
        }


def states(outcome):
    """The bits of each rank's weights and buffers."""
    return {
        result["rank"]: [each.numpy().tobytes() for each in result["state"].values()]
        for result in outcome.results
    }


def verdicts(outcome):
    """Each verdict's name, step and rank. A bad device's step is the one that was redone."""
    journal = outcome.journal
    found = journal.events("coordinator", "judged", "verdict", "step", "rank")
    steps = dict(journal.events("coordinator", "decided", "generation", "step"))
    for cause, generation, rank in journal.events(
        "coordinator", "faulted", "cause", "generation", "rank"
    ):
        if cause == "arithmetic":
            found.append(
                ("bad device" if rank >= 0 else "no culprit", steps[generation + 1] + 1, rank)
            )
    return found
