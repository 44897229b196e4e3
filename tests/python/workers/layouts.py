"""Trains a model in each buffer layout twice: in steps 1 to 8, and through faults in 9 to 16.

Plain sums stop after six steps of each half, before the resize. Exact ones go on.
"""

import torch
from common import digest, report
from forks import run, write_outcomes
from torch import nn, optim
from trainers import Wrapper

from regroup.torch import BufferLayout, ReplicaOptimizer, Training, mpu

MICROBATCHES, HALF, PLAIN_STEPS = 4, 8, 6
SETTINGS = {"lr": 0.01, "eps": 1e-3}


class Model(nn.Module):
    def __init__(self, expert=None):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.second = nn.Linear(5, 700), nn.Linear(700, 3).bfloat16()
        self.expert = nn.Identity()
        if expert is not None:
            torch.manual_seed(1 + expert)
            self.expert = nn.Sequential(nn.Linear(3, 400), nn.Linear(400, 3))
            for each in self.expert.parameters():
                each.allreduce = False

    def forward(self, microbatch):
        x = torch.randn(4, 5, generator=torch.Generator().manual_seed(microbatch))
        y = self.expert(self.second(self.first(x).tanh().bfloat16()).float())
        return (y - x[:, :3]).square().mean()


class Run:
    def __init__(self, training, layout, exact):
        self.name, self.exact = f"{layout.name}/{'exact' if exact else 'plain'}", exact
        has_experts = layout is BufferLayout.dense_and_expert
        model = Model(mpu.get_expert_model_parallel_rank() if has_experts else None)
        # Each member pads differently, as Megatron does at different world sizes.
        self.model = Wrapper(model, layout.name, padding=7 * training.job.member)
        assert BufferLayout.of(self.model) is layout
        self.first_addresses = self.addresses()
        self.optimizer = ReplicaOptimizer(
            model.parameters(),
            optim.AdamW,
            buffers=self.model,
            max_norm=0.5,
            exact=exact,
            **SETTINGS,
        )
        self.norms = []
        training.protect(self.model, self.optimizer, self)

    def addresses(self):
        return [(each.data_ptr(), each.main_grad.data_ptr()) for each in self.model.parameters()]

    def state_dict(self):
        return {"norms": self.norms}

    def load_state_dict(self, state):
        self.norms = state["norms"]

    def train(self, step):
        for id in step.microbatches:
            self.model.module(id % (HALF * MICROBATCHES)).backward()
            self.optimizer.accumulate(step)
        self.model.synchronize()
        self.norms.append(self.optimizer.step(step).gradient_norm)

    def bits(self):
        assert self.addresses() == self.first_addresses
        return digest(self.model.state_dict(), self.norms)


def serial_norms(has_experts):
    """The gradient norms in plain PyTorch. With four ranks, microbatch i goes to expert i mod 2."""
    models = [Model(0), Model(1)] if has_experts else [Model()] * 2
    models[1].first, models[1].second = models[0].first, models[0].second
    parameters = list(nn.ModuleList(models).parameters())
    masters = [each.detach().float().clone() for each in parameters]
    optimizer = optim.AdamW(masters, **SETTINGS)
    for number in range(PLAIN_STEPS):
        for id in range(number * MICROBATCHES, (number + 1) * MICROBATCHES):
            (models[id % 2](id) / MICROBATCHES).backward()
        for master, each in zip(masters, parameters):
            master.grad, each.grad = each.grad.float(), None
        yield nn.utils.clip_grad_norm_(masters, 0.5).item()
        optimizer.step()
        for master, each in zip(masters, parameters):
            each.detach().copy_(master)


def main():
    mpu.initialize(ep=2)
    training = Training(MICROBATCHES)
    kinds = [(layout, exact) for layout in BufferLayout for exact in (False, True)]
    # A resize changes which microbatch goes to which expert, so the bits would differ.
    kinds.remove((BufferLayout.dense_and_expert, True))
    halves = [[Run(training, *kind) for kind in kinds] for _ in range(2)]

    def train(step):
        half, number = divmod(step.number - 1, HALF)
        for each in halves[half]:
            if each.exact or number < PLAIN_STEPS:
                each.train(step)

    training.run(2 * HALF, train)
    report(
        world=training.job.world_size,
        fault_free={each.name: each.bits() for each in halves[0]},
        faulty={each.name: each.bits() for each in halves[1]},
        norms={each.name: each.norms[:PLAIN_STEPS] for each in halves[1]},
        serial=[list(serial_norms(has_experts)) for has_experts in (False, True)],
    )


FAULTS = [
    "abort@rank=2,step=9,op=reduce_scatter",
    # By then the other buffers are reduced.
    "kill@rank=1,step=10,op=reduce_scatter,group=expert_dp",
    "abort@rank=0,step=11,point=voted",
    "abort@rank=3,step=12,point=publish",
    "bitflip@rank=2,step=13,state=optimizer14/experts/master",
    "kill@rank=3,step=15,point=vote",
]
write_outcomes(run(main, 4, *FAULTS, spares=1))
