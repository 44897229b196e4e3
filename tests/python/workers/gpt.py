"""Trains megatron-core's GPT with its own schedule and buffers, and Regroup's optimizer."""

import argparse
import copy
import functools
import itertools

import torch
import torch.distributed as dist
import without_cuda
from common import DEVICE, digest, report
from megatron.core import parallel_state, tensor_parallel
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.distributed.finalize_model_grads import finalize_model_grads
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.module import Float16Module
from megatron.core.transformer.moe import moe_utils

from regroup.torch import BufferLayout, Training, megatron, mpu
from regroup.torch.training.optimizer import _buckets

VOCABULARY, LENGTH, ROWS, MICROBATCHES, STEPS = 64, 16, 2, 6, 8

parser = argparse.ArgumentParser()
for axis in ("--tp", "--pp", "--ep"):
    parser.add_argument(axis, type=int, default=1)
parser.add_argument("--type", default="float32")
parser.add_argument("--dropout", type=float, default=0)
parser.add_argument("--exact", action="store_true")
parser.add_argument("--per-token", action="store_true")
parser.add_argument("--expert-bias", action="store_true")
parser.add_argument("--until-grown", action="store_true")
parser.add_argument("--compare", action="store_true", help="train with Megatron's optimizer too")
args = parser.parse_args()
_buckets.BUCKET_ELEMENTS = 10_000
precision = {"bf16": args.type == "bfloat16", "fp16": args.type == "float16"}
precision["params_dtype"] = getattr(torch, args.type)


def seed_tracker(seed):
    tensor_parallel.model_parallel_cuda_manual_seed(seed + 100 * mpu.get_pipe_parallel_rank())


def build(make_optimizer):
    torch.manual_seed(1234)  # Some layers draw their first weights on the host.
    seed_tracker(1234)
    experts = 2 * args.ep if args.ep > 1 else None
    config = TransformerConfig(
        num_layers=2,
        hidden_size=32,
        num_attention_heads=4,
        tensor_model_parallel_size=args.tp,
        pipeline_model_parallel_size=args.pp,
        expert_model_parallel_size=args.ep,
        num_moe_experts=experts,
        moe_router_enable_expert_bias=args.expert_bias,
        moe_router_score_function="sigmoid" if args.expert_bias else "softmax",
        add_bias_linear=not experts,
        hidden_dropout=args.dropout,
        attention_dropout=args.dropout,
        pipeline_dtype=precision["params_dtype"],
        calculate_per_token_loss=args.per_token,
        finalize_model_grads_func=finalize_model_grads,
        **precision,
    )
    model = GPTModel(
        config,
        get_gpt_layer_local_spec(experts),
        VOCABULARY,
        LENGTH,
        pre_process=mpu.is_pipeline_first_stage(),
        post_process=mpu.is_pipeline_last_stage(),
        share_embeddings_and_output_weights=True,
    ).to(DEVICE)
    if args.type != "float32":
        model = Float16Module(config, model)
    buckets = DistributedDataParallelConfig(
        grad_reduce_in_fp32=True,
        use_distributed_optimizer=True,
        overlap_grad_reduce=True,
        overlap_param_gather=make_optimizer is not get_megatron_optimizer,
        bucket_size=5000,
    )
    model = DistributedDataParallel(config, buckets, model)
    config.no_sync_func = model.no_sync
    settings = OptimizerConfig(
        lr=0.01,
        min_lr=0.001,
        decoupled_lr=0.02,
        weight_decay=0.1,
        adam_eps=1e-4,
        clip_grad=0.5,
        initial_loss_scale=2.0**12,
        loss_scale_window=3,
        hysteresis=1,
        log_num_zeros_in_grad=True,
        use_distributed_optimizer=True,
        **precision,
    )
    optimizer = make_optimizer(settings, [model])
    config.grad_scale_func = optimizer.scale_loss
    scheduler = OptimizerParamScheduler(
        optimizer, 0.002, 0.01, 0.001, 2, STEPS, "cosine", 0.1, 0.1, STEPS, "constant"
    )
    return model, optimizer, scheduler


def forward(ids, model):
    id = next(ids)
    start = torch.randint(VOCABULARY, (ROWS, 1), generator=torch.Generator().manual_seed(id or 0))
    text = ((start + torch.arange(LENGTH + 1)) % VOCABULARY).to(DEVICE)
    positions = torch.arange(LENGTH - 2, device=DEVICE).expand(ROWS, -1)
    positions = torch.cat([positions, positions[:, :2]], 1)  # Two positions get no gradient.
    mask = torch.ones(1, 1, LENGTH, LENGTH, dtype=torch.bool, device=DEVICE).triu(1)

    def loss(losses):
        tokens = torch.tensor(0 if id is None else losses.numel(), device=DEVICE).int()
        weight = 1e9 if precision["fp16"] and id == 7 else id is not None  # Step 2 overflows.
        return losses.float().sum() * weight, tokens, {"loss": losses.mean().item()}

    return model(text[:, :-1], positions, mask, labels=text[:, 1:].contiguous()), loss


def passes(model, ids):
    get_forward_backward_func()(
        forward_step_func=forward,
        data_iterator=iter(ids),
        model=[model],
        num_microbatches=len(ids),
        seq_length=LENGTH,
        micro_batch_size=ROWS,
    )


def finish(optimizer, scheduler):
    updated, norm, zeros = optimizer.step()
    if updated:
        scheduler.step(1)
    return [updated, optimizer.get_loss_scale().item(), float(norm or 0), int(zeros or 0)]


def train(step):
    gathers = optimizer.optimizer._shards[0].gathers
    late.append(len(gathers._works))
    model.zero_grad_buffer()
    optimizer.zero_grad()
    if args.exact:
        for id in step.microbatches:
            seed_tracker(step.seed(id) >> 8)
            passes(model, [id])
            optimizer.accumulate()
    else:
        passes(model, step.microbatches + [None] * (step.passes - len(step.microbatches)))
    assert not gathers._works
    early.append(sum(each._started for each in optimizer.optimizer._buckets()))
    history.rows.append([dist.get_world_size(), *finish(optimizer, scheduler)])
    first = parallel_state.get_tensor_model_parallel_src_rank()
    assert first == mpu.get_tensor_model_parallel_src_rank()


def train_as_megatron_does():
    model, optimizer, scheduler = build(get_megatron_optimizer)
    dp, rank = mpu.get_data_parallel_world_size(), mpu.get_data_parallel_rank()
    share = MICROBATCHES // dp
    for first in itertools.islice(itertools.count(rank * share, MICROBATCHES), STEPS):
        model.zero_grad_buffer()
        optimizer.zero_grad()
        passes(model, range(first, first + share))
        theirs["rows"].append(finish(optimizer, scheduler))
    theirs["difference"] = (weights(model) - ours).abs().max().item()


def weights(model):
    return torch.cat([each.detach().float().flatten().cpu() for each in model.parameters()])


class History:
    def __init__(self):
        self.rows = []

    def state_dict(self):
        return copy.deepcopy(vars(self))

    def load_state_dict(self, state):
        vars(self).update(state)


if DEVICE == "cpu":
    without_cuda.install()
vars(moe_utils).setdefault("te_general_gemm", None)  # Undefined without Transformer Engine.
torch.use_deterministic_algorithms(True, warn_only=True)
mpu.initialize(args.tp, args.pp, ep=args.ep)
training = Training(MICROBATCHES)
megatron.initialize()
make_ours = functools.partial(megatron.DistributedOptimizer, training, exact=args.exact)
model, optimizer, scheduler = build(make_ours)
addresses = [(each.data_ptr(), each.main_grad.data_ptr()) for each in model.parameters()]
history, early, late = History(), [], []
training.protect(scheduler, history)
for last in itertools.count(STEPS):
    training.run(last, train)
    if last == training.job.step and not (args.until_grown and history.rows[-1][0] < 4):
        break

assert addresses == [(each.data_ptr(), each.main_grad.data_ptr()) for each in model.parameters()]
ours, theirs = weights(model), {"rows": []}
if args.compare:
    training.once(train_as_megatron_does)
coordinates = training.job.mesh.coordinates(training.job.rank)
report(
    coordinates=f"tp{coordinates.tp} pp{coordinates.pp} ep{coordinates.ep}",
    early_buckets=early[-1],
    late_gathers=late[-1],
    layout=BufferLayout.of(model).name,
    worlds=[row[0] for row in history.rows],
    rows=[row[1:] for row in history.rows],
    bits=digest(ours, scheduler.state_dict()),
    biases=[value.tolist() for key, value in model.named_buffers() if "expert_bias" in key],
    theirs=theirs,
)
