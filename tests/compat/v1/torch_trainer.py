"""Frozen: every later release must pass this file as it is.

It trains one model with DDP and another with ReplicaOptimizer, and then each again with PyTorch
alone. Samples are not shuffled, since their order would be that of PyTorch's release.
"""

import os

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.optim.lr_scheduler import StepLR
from torch.utils.data import DataLoader, TensorDataset

import regroup.torch
from regroup.torch import ElasticSampler, ReplicaOptimizer, Training, mpu

STEPS, MICROBATCHES, SIZE = 20, 3, 2
x = torch.linspace(-1, 1, 2 * STEPS * MICROBATCHES * SIZE).view(-1, 2)
data = TensorDataset(x, x @ torch.tensor([[3.0], [-1.0]]) + 2)


def make_model():
    model = torch.nn.Linear(2, 1)
    torch.nn.init.zeros_(model.weight), torch.nn.init.zeros_(model.bias)
    return model


def loss_of(model, inputs, targets):
    return (model(inputs) - targets).square().mean()


def check_against_pytorch(trained, optimizer_class, **settings):
    model = make_model()
    optimizer = optimizer_class(model.parameters(), **settings)
    scheduler = StepLR(optimizer, 5, 0.5)
    for batch in DataLoader(data, batch_size=MICROBATCHES * SIZE):
        optimizer.zero_grad()
        loss_of(model, *batch).backward()
        optimizer.step()
        scheduler.step()
    torch.testing.assert_close(trained.state_dict(), model.state_dict(), atol=1e-4, rtol=0)


class Counter:
    count = 0

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


# A job that resumes must meet the samples in the order that it left.
assert ElasticSampler(range(10), 4).indices(2) == [6, 2, 5, 6]

dist.init_process_group("regroup")
mpu.initialize_model_parallel(1, 1)
training = Training(microbatches=MICROBATCHES, seed=7)
whole, split = (
    DataLoader(
        data, batch_sampler=ElasticSampler(data, microbatch_size=SIZE, shuffle=False, seed=0)
    )
    for _ in range(2)
)
replicated, sharded, counter = DistributedDataParallel(make_model()), make_model(), Counter()
sgd = torch.optim.SGD(replicated.parameters(), lr=0.05, momentum=0.5)
adamw = ReplicaOptimizer(sharded.parameters(), torch.optim.AdamW, lr=0.1, max_norm=100, exact=True)
schedulers = [StepLR(sgd, 5, 0.5), StepLR(adamw, 5, 0.5)]
training.protect(replicated, sgd, sharded, adamw, *schedulers)
training.protect(counter, per_rank=True, capacity=256, group="dp")


def train(step):
    counter.count += 1
    assert counter.count == step.number and step.passes == len(step.microbatches)
    sgd.zero_grad()
    (loss_of(replicated, *step.batch(whole)) * step.weight).backward()
    step.on_update(sgd.step)

    for id, batch in zip(step.microbatches, step.batches(split)):
        torch.manual_seed(step.seed(id))
        loss = loss_of(sharded, *batch)
        loss.backward()
        adamw.accumulate(step, loss)
    result = adamw.step(step, loss_scale=1)
    assert not result.skipped and result.gradient_norm > 0
    for scheduler in schedulers:
        step.on_update(scheduler.step)
    step.on_commit(lambda: training.job.log_scalar("loss", result.loss))


def count_ranks():
    ones = torch.ones(1)
    dist.all_reduce(ones, group=regroup.torch.group("dp"))
    assert ones.item() == mpu.get_data_parallel_world_size() == regroup.torch.job().world_size


training.run(STEPS, train)
assert training.once(count_ranks) and training.job.step == STEPS
check_against_pytorch(replicated.module, torch.optim.SGD, lr=0.05, momentum=0.5)
check_against_pytorch(sharded, torch.optim.AdamW, lr=0.1)
os.write(1, b"passed\n")
dist.destroy_process_group()
