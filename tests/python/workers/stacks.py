"""Gives `mpu` to DeepSpeed and compares it with Megatron, with neither patched."""

import inspect

import pytest
import torch
import torch.distributed as dist
from common import report
from deepspeed import comm, ops
from deepspeed.runtime.pipe.topology import PipelineParallelGrid, PipeModelDataParallelTopology
from deepspeed.utils import bwc
from forks import members, run, write_outcomes
from megatron.core import parallel_state, tensor_parallel
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.optimizer import OptimizerConfig
from megatron.core.transformer import TransformerConfig
from trainers import Wrapper

from regroup import UsageError
from regroup.torch import Training, job, megatron, mpu


def answer(module, name, keywords):
    value = getattr(module, name)(**keywords)
    return members(value) if isinstance(value, dist.ProcessGroup) else value


def compare_with_megatron():
    """Compares every accessor that both have, with each of its flags. Returns how many there
    are."""
    names = [name for name in dir(mpu) if name.startswith(("get_", "is_"))]
    names = [name for name in names if hasattr(parallel_state, name)]
    names = [name for name in names if not name.startswith("get_model_parallel")]
    for name in names:
        flags = inspect.signature(getattr(parallel_state, name)).parameters
        calls = [{"check_initialized": False} if "check_initialized" in flags else {}]
        calls += [
            {flag: True} for flag in ("with_context_parallel", "tp_only_amax_red") if flag in flags
        ]
        if "vp_stage" in flags:
            calls += [{"ignore_virtual": False, "vp_stage": stage} for stage in (0, 1)]
        for keywords in calls:
            ours, theirs = answer(mpu, name, keywords), answer(parallel_state, name, keywords)
            assert ours == theirs, (name, keywords, ours, theirs)
    assert members(parallel_state.get_model_parallel_group()) == job().group("tp-pp").ranks
    return len(names)


def ask_deepspeed():
    tensor, pipeline = job().group("tp"), job().group("pp")
    assert bwc.bwc_tensor_model_parallel_rank(mpu) == tensor.rank
    assert bwc.bwc_tensor_model_parallel_world_size(mpu) == tensor.size
    assert members(bwc.bwc_tensor_model_parallel_group(mpu)) == tensor.ranks
    assert bwc.bwc_pipeline_parallel_world_size(mpu) == pipeline.size
    assert members(bwc.bwc_pipeline_parallel_group(mpu)) == pipeline.ranks


def same_groups(mesh):
    axes = ("tp", "cp", "ep", "dp", "pp", "expert_dp")
    return all(mesh.groups(axis) == job().mesh.groups(axis) for axis in axes)


def equal_groups(*sizes, **keywords):
    dist.init_process_group("regroup")
    parallel_state.initialize_model_parallel(*sizes, **keywords)
    read = mpu.mesh_of(parallel_state)
    mpu.initialize_model_parallel(*sizes, **keywords)
    assert same_groups(read) and read.shape.virtual_stages == job().mesh.shape.virtual_stages
    ask_deepspeed()
    report(compared=compare_with_megatron())


def resized():
    mpu.initialize(2, 2)
    training = Training()
    megatron.initialize()
    worlds = []

    def body(step):
        compare_with_megatron()
        ask_deepspeed()
        step.on_commit(lambda: worlds.append(dist.get_world_size()))

    training.run(3, body)
    report(worlds=worlds)


def pipeline_grid():
    mpu.initialize(2, 2)
    ops.__compatible_ops__.clear()  # Or it would spend minutes compiling an all_reduce of its own.
    comm.init_distributed("regroup", dist_init_required=False)
    grid = PipelineParallelGrid(PipeModelDataParallelTopology(num_pp=2, num_mp=2, num_dp=2))
    report(same=same_groups(mpu.mesh_of(grid)))


def unpatched_model():
    mpu.initialize(tp=2)
    megatron.initialize()
    config = TransformerConfig(
        num_layers=1,
        hidden_size=8,
        num_attention_heads=2,
        tensor_model_parallel_size=2,
        use_cpu_initialization=True,
    )
    model = GPTModel(config, get_gpt_layer_local_spec(), 16, 4)
    mlp, x = model.decoder.layers[0].mlp, torch.ones(4, 1, 8, requires_grad=True)
    mlp(x)[0].sum().backward()
    tokens = torch.zeros(1, 4, dtype=torch.long)
    stops = None
    try:
        model(tokens, tokens, None)
    except Exception as error:  # noqa: BLE001
        stops = str(error)
    split = tensor_parallel.param_is_not_tensor_parallel_duplicate(mlp.linear_fc1.weight)
    report(split=split, gradient=x.grad.flatten().tolist(), stops=stops)


def refusals():
    mpu.initialize()
    training = Training()
    megatron.initialize()
    model = Wrapper(torch.nn.Linear(2, 2), "parameters_and_gradients")
    model.config = TransformerConfig(num_layers=1, hidden_size=8, num_attention_heads=2)

    def make(chunk=model, lr=0.1, **settings):
        return megatron.DistributedOptimizer(training, OptimizerConfig(lr=lr, **settings), [chunk])

    optimizer = make()
    training.run(1, lambda _: optimizer.step())
    calls = {
        "made its groups already": megatron.initialize,
        "Linear has an unknown buffer layout": lambda: make(model.module),
        "has no lr": lambda: make(lr=None),
        "not 'muon'": lambda: make(optimizer="muon"),
        "optimizer_cpu_offload": lambda: make(optimizer_cpu_offload=True),
        "only in the body": optimizer.step,
        "before the first run": optimizer.reload_model_params,
        "checkpoints save it": optimizer.sharded_state_dict,
    }
    for complaint, call in calls.items():
        with pytest.raises(UsageError, match=complaint):
            call()
    report(refused=len(calls))


outcomes = {
    "refusals": run(refusals, 1),
    "tp2 pp2": run(lambda: equal_groups(2, 2), 8),
    "tp2 pp4 virtual": run(lambda: equal_groups(2, 4, 2), 8),
    "tp2 cp2 ep2": run(
        lambda: equal_groups(2, context_parallel_size=2, expert_model_parallel_size=2), 8
    ),
    "tp-pp-dp": run(lambda: equal_groups(2, 2, order="tp-cp-ep-pp-dp"), 8),
    "resized": run(resized, 8, "kill@rank=1,step=2,point=vote"),
    "grid": run(pipeline_grid, 8),
    "model": run(unpatched_model, 2),
}
write_outcomes(outcomes)
