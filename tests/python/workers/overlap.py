"""Trains under a wrapper that reports its gradients as Megatron's does with overlap_grad_reduce,
and asks for its weights as that does with overlap_param_gather.

Each way of using it must give the bits that it gives with no overlap.
"""

from types import SimpleNamespace

import torch
import torch.distributed as dist
from common import digest, report
from torch import nn, optim
from trainers import Wrapper

from regroup.torch import ReplicaOptimizer, Training
from regroup.torch.training.optimizer import _buckets

_buckets.BUCKET_ELEMENTS = 2000
WAYS, STEPS = ("plain", "no_sync_forgotten", "scaled_by_rank", "changes_its_ways"), 6


class Run:
    def __init__(self, way, overlaps):
        torch.manual_seed(0)
        self.way, self.early, self.started = way, set(), 0
        layers = nn.Sequential(*(nn.Linear(40, 40) for _ in range(5)))
        self.model = model = Wrapper(layers, "parameters_and_gradients")
        self.group = group = SimpleNamespace(is_last_microbatch=True)
        model.ddp_config = SimpleNamespace(overlap_grad_reduce=overlaps)
        model.param_to_bucket_group = dict.fromkeys(layers.parameters(), group)
        model.finish_grad_sync = model.disable_forward_pre_hook = lambda: None
        model.use_forward_hook, group.params = overlaps, list(layers.parameters())
        if overlaps:
            layers.register_forward_pre_hook(lambda *_: group.finish_param_sync())
        for each in layers.parameters():
            each.tensor_model_parallel = True
            if overlaps:
                each.register_post_accumulate_grad_hook(lambda p: group.register_grad_ready(p))
        layers[1].weight.register_hook(self.count_started)
        self.optimizer = ReplicaOptimizer(layers.parameters(), optim.AdamW, buffers=model, lr=0.01)
        training.protect(model, self.optimizer)

    def count_started(self, _):
        self.started = sum(each._started for each in self.optimizer._buckets())

    def train(self, step):
        has_changed = self.way == "changes_its_ways" and step.number >= 5
        for id in step.microbatches:
            is_last = id == step.microbatches[-1]
            self.group.is_last_microbatch = is_last or has_changed or self.way == WAYS[1]
            x = torch.randn(4, 40, generator=torch.Generator().manual_seed(id))
            self.model.module(x).square().mean().backward()
        self.model.finish_grad_sync()
        if self.way == "scaled_by_rank":
            self.model.buffers[0].grad_data.mul_(1 + dist.get_rank())
        self.optimizer.step(step)
        if self.started:
            step.on_commit(lambda: self.early.add(step.number))


dist.init_process_group("regroup")
training = Training(6)
runs = {(way, overlaps): Run(way, overlaps) for way in WAYS for overlaps in (False, True)}
training.run(STEPS, lambda step: [each.train(step) for each in runs.values()])
report(
    bits={way: [digest(runs[way, each].model.state_dict()) for each in (0, 1)] for way in WAYS},
    early={way: sorted(runs[way, True].early) for way in WAYS},
    gathered_buckets=len(runs["plain", True].optimizer._shards[0].gathers._buckets),
    generation=training.job.generation,
)
