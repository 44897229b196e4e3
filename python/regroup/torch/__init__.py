"""Regroup for PyTorch. Importing this registers the `torch.distributed` back end "regroup".

The names below are public, and so are the modules `mpu`, `megatron` and `weight_sync`, and the
packages `checkpoint` and `trainers`. The packages `backend`, `training` and `frameworks` are internal.
"""

from regroup.torch import mpu
from regroup.torch._flags import add_arguments, apply_arguments
from regroup.torch.backend._process_group import ProcessGroup
from regroup.torch.backend._registration import group, register
from regroup.torch.backend._session import job
from regroup.torch.frameworks._accelerate import AccelerateAdapter
from regroup.torch.frameworks._ddp import DdpAdapter
from regroup.torch.frameworks._deepspeed import DeepSpeedAdapter
from regroup.torch.frameworks._fsdp import FsdpAdapter
from regroup.torch.frameworks._megatron import BufferLayout, MegatronAdapter
from regroup.torch.frameworks._pipelining import PipeliningAdapter
from regroup.torch.frameworks._zero import ZeroRedundancyAdapter
from regroup.torch.training import _patches
from regroup.torch.training._adapter import ADAPTERS
from regroup.torch.training._step import Step
from regroup.torch.training._training import Plan, Training
from regroup.torch.training.data._sampler import ElasticSampler
from regroup.torch.training.optimizer._replica_optimizer import ReplicaOptimizer, StepResult

__all__ = [
    "BufferLayout",
    "ElasticSampler",
    "Plan",
    "ProcessGroup",
    "ReplicaOptimizer",
    "Step",
    "StepResult",
    "Training",
    "add_arguments",
    "apply_arguments",
    "group",
    "job",
    "mpu",
]

register()
ADAPTERS.extend(
    [
        DdpAdapter(),
        FsdpAdapter(),
        MegatronAdapter(),
        PipeliningAdapter(),
        AccelerateAdapter(),
        ZeroRedundancyAdapter(),
        DeepSpeedAdapter(),
    ]
)
_patches.install()
