"""A training script, as lines that features add to a fixed frame."""

import textwrap
from collections import defaultdict

IMPORTS = """\
import os, time
import torch
from torch import nn, optim
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, IterableDataset
"""

# The reference in one process has stand-ins for these.
DISTRIBUTED_IMPORTS = """\
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DistributedSampler
from regroup.torch import ElasticSampler, ReplicaOptimizer, Training
from forked_jobs import may_die
"""

# A line that is only "@marker" is replaced by the lines that were added under that marker.
_FRAME = """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.middle, self.last = nn.Linear(8, 6), nn.Linear(6, 6), nn.Linear(6, 2)
        @layers

    def forward(self, x):
        @input
        h = self.first(x).tanh()
        h = self.middle(h).tanh()
        @hidden
        return self.last(h)

    @methods


class Log:
    def __init__(self):
        self.lines = []

    def state_dict(self):
        return {"lines": self.lines}

    def load_state_dict(self, state):
        self.lines = state["lines"]


def loss_of(model, x):
    return (model(x) - x[:, :2].sin()).square().mean() * factor


def whole(tensor):
    return (tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor).detach().clone()


def weights(module):
    return [whole(each) for each in module.parameters()]


@definitions
dist.init_process_group("regroup")
factor, logged, results = 1.0, [], {}
@before_training
@training
@start_up
may_die("start-up")
@seed
net = Net()
@prepare
@wrap
@optimizers
@setup
@protect


def train(step):
    if dist.get_world_size() < int(os.environ.get("AWAITED_SIZE", 0)):
        time.sleep(0.02)  # Or the steps would run out before a newcomer is ready.
    @before_passes
    @passes
    @after_passes
    @update
    @logging


for epoch, last_step in enumerate(LAST_STEPS[: int(os.environ.get("RUNS", 99))]):
    @before_run
    training.run(last_step, train)
    may_die(f"after step {last_step}")
    @between_runs
@last_call
@results
"""


class Script:
    def __init__(self):
        self._lines = defaultdict(list)
        self.microbatches = 0
        self.protected = []
        self.mistake = None
        """A key of `features.MISTAKES`, or None. Only a script with a mistake may be refused."""
        self.sections = []
        """The steps after which the script calls once()."""

    def add(self, marker, *lines):
        assert f"@{marker}\n" in _FRAME, marker
        for each in lines:
            self._lines[marker] += textwrap.dedent(each).strip("\n").splitlines()

    def has(self, marker):
        return bool(self._lines[marker])

    def add_result(self, name, expression):
        """Names that begin with "rank 0" are compared for that rank alone. Results are read after
        the last call, since between the calls that it skips a late worker has later state."""
        self.add("results", f"results[{name!r}] = {expression}")

    def text(self):
        lines = []
        for line in _FRAME.splitlines():
            indent, mark, marker = line.partition("@")
            lines += [indent + each for each in self._lines[marker]] if mark else [line]
        return "\n".join(lines) + "\n"
