"""Lets Megatron run on the CPU: what it asks of CUDA, it gets from the host."""

import contextlib
import functools
import typing

import torch
import typing_extensions

FACTORIES = ("arange", "empty", "full", "ones", "rand", "randn", "tensor", "zeros")


def on_host(factory):
    @functools.wraps(factory)
    def make(*arguments, device=None, **keywords):
        return factory(*arguments, device=None if str(device) == "cuda" else device, **keywords)

    return make


class Stream:
    def __init__(self, *_, **__):
        pass

    def __getattr__(self, _):
        return lambda *_: self


def install():
    from megatron.core import utils
    from megatron.core.tensor_parallel import random

    for name in FACTORIES:
        setattr(torch, name, on_host(getattr(torch, name)))
    torch.Tensor.cuda = lambda self, *_, **__: self
    type_of = torch.Tensor.type
    torch.Tensor.type = lambda self, *to: (
        type_of(self, *to) if to else type_of(self).replace("torch.", "torch.cuda.")
    )
    torch.cuda.current_device = lambda: "cpu"
    torch.cuda.synchronize = lambda: None
    torch.cuda.Stream = torch.cuda.current_stream = Stream
    torch.cuda.stream = lambda _: contextlib.nullcontext()
    torch.cuda.manual_seed = torch.default_generator.manual_seed
    torch.cuda.get_rng_state = random._get_cuda_rng_state = lambda **_: torch.get_rng_state()
    random._set_cuda_rng_state = lambda state, **_: torch.set_rng_state(state)
    random.logging.getLogger(random.__name__).disabled = True  # "CPU RNG state changed"
    utils.nvtx_range_push = utils.nvtx_range_pop = lambda *_, **__: None


def install_for_pretrain():
    # It is all that this release of Megatron needs of Python 3.12.
    vars(typing).setdefault("override", typing_extensions.override)
    import megatron.training  # While PyTorch still says that it has no CUDA.

    install()
    cuda = torch.cuda
    cuda.is_available, cuda.device_count = lambda: True, lambda: 1
    cuda.set_device = cuda.empty_cache = lambda *_: None
    cuda.is_current_stream_capturing = lambda: False
    megatron.training.arguments.get_device_arch_version = lambda: 9
    exchange = torch.distributed.all_to_all_single

    def exchange_lists(output, input, output_split_sizes=None, input_split_sizes=None, **keywords):
        """Megatron makes arrays of the sizes only if they are on a GPU."""
        sizes = (
            None if e is None else list(map(int, e))
            for e in (output_split_sizes, input_split_sizes)
        )
        return exchange(output, input, *sizes, **keywords)

    torch.distributed.all_to_all_single = exchange_lists
    cuda.set_rng_state = torch.set_rng_state
    megatron.training.training.report_memory = lambda *_, **__: None
    megatron.training.training.set_jit_fusion_options = lambda *_, **__: None
    megatron.training.training.warmup_training_kernels = lambda *_, **__: None
    megatron.training.initialize._compile_dependencies = torch.distributed.barrier

    kind = megatron.core.optimizer.DistributedOptimizer
    get_state, put_state = kind.state_dict, kind.load_state_dict

    def get_state_of_new_optimizer(self):
        """Without Transformer Engine, Megatron cannot load into one that has never stepped."""
        for master in (each for group in self.param_groups for each in group["params"]):
            if not self.optimizer.state[master]:
                moments = {key: torch.zeros_like(master) for key in ("exp_avg", "exp_avg_sq")}
                self.optimizer.state[master].update(moments, step=torch.tensor(0.0))
        return get_state(self)

    def put_state_with_own_steps(self, saved):
        """It would also give all parameters one tensor for their step, and each would add to it."""
        put_state(self, saved)
        for state in self.optimizer.state.values():
            state["step"] = state["step"].clone()

    kind.state_dict, kind.load_state_dict = get_state_of_new_optimizer, put_state_with_own_steps
