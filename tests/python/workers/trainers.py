"""Stand-ins for Megatron's data-parallel wrapper in four of its releases, with its attribute
names."""

import torch
from torch import nn


def forbidden(*_):
    raise AssertionError("the trainer has communicated by itself")


class MemoryBuffer:
    def __init__(self, parameters, dtype, padding):
        self.data, _ = lay_out(parameters, dtype, [len(parameters)], padding)
        self.numel = len(self.data)


class GradBuffer:
    finish_grad_sync = forbidden

    def __init__(self, parameters, dtype, padding):
        self.data, self.buckets = lay_out(parameters, dtype, [1, len(parameters) - 1], padding)
        self.numel = len(self.data)


class ParamAndGradBuffer:
    finish_grad_sync = forbidden

    def __init__(self, parameters, dtype, padding):
        self.grad_data, self.buckets = lay_out(parameters, dtype, [1] * len(parameters), padding)
        self.param_data = torch.zeros_like(self.grad_data, dtype=parameters[0].dtype)
        for each in parameters:
            view = self.param_data.narrow(0, each.main_grad.storage_offset(), each.numel())
            each.data = view.view_as(each).copy_(each.detach())


def lay_out(parameters, dtype, bucket_lengths, padding):
    """Places the gradients in reverse, the order of their arrival, with `padding` after each
    bucket."""
    left = list(parameters)
    memory = torch.zeros(sum(p.numel() for p in left) + padding * len(bucket_lengths), dtype=dtype)
    at, buckets = 0, []
    for length in bucket_lengths:
        begin = at
        for each in [left.pop() for _ in range(length)]:
            each.main_grad = memory[at : at + each.numel()].view_as(each)
            at += each.numel()
        at += padding
        buckets.append(memory[begin:at])
    return memory, buckets


def to_main_grad(parameter):
    parameter.main_grad.add_(parameter.grad)
    parameter.grad = None


class Wrapper(nn.Module):
    allreduce_gradients = forbidden

    def __init__(self, module, layout, padding=3):
        super().__init__()
        self.module = module
        dense, experts = {}, {}
        for each in module.parameters():
            kind = dense if getattr(each, "allreduce", True) else experts
            kind.setdefault(each.dtype, []).append(each)
            each.register_post_accumulate_grad_hook(to_main_grad)
        if layout == "flat":
            self._grad_buffers = {t: MemoryBuffer(p, t, padding) for t, p in dense.items()}
        elif layout == "bucketed":
            self.grad_buffers = {t: GradBuffer(p, t, padding) for t, p in dense.items()}
        else:
            self.buffers, self.expert_parallel_buffers = (
                [ParamAndGradBuffer(p, torch.float32, padding) for p in kind.values()]
                for kind in (dense, experts)
            )

    def synchronize(self):
        self.allreduce_gradients()
        for each in [*vars(self).get("grad_buffers", {}).values(), *vars(self).get("buffers", [])]:
            each.finish_grad_sync()
