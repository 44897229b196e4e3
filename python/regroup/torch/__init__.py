"""Regroup for PyTorch. Importing this registers the `torch.distributed` back end "regroup"."""

from regroup.torch import _patches, mpu
from regroup.torch._c10d import group, register
from regroup.torch._layouts import BufferLayout
from regroup.torch._process_group import ProcessGroup
from regroup.torch._replica_optimizer import ReplicaOptimizer, StepResult
from regroup.torch._sampler import ElasticSampler
from regroup.torch._session import job
from regroup.torch._step import Step
from regroup.torch._training import Training

__all__ = [
    "BufferLayout",
    "ElasticSampler",
    "ProcessGroup",
    "ReplicaOptimizer",
    "Step",
    "StepResult",
    "Training",
    "group",
    "job",
    "mpu",
]

register()
_patches.install()
