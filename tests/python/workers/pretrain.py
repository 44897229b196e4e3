"""A pretraining script for Megatron-LM, which knows nothing of Regroup. Each rank ends by saving its
weights."""

import copy
import hashlib
import os
import signal
import time
from pathlib import Path

import torch
import without_cuda

if not torch.cuda.is_available():
    without_cuda.install_for_pretrain()

from megatron.core import mpu
from megatron.core.enums import ModelType
from megatron.core.transformer.dot_product_attention import DotProductAttention
from megatron.training import get_args, pretrain
from megatron.training.argument_utils import pretrain_cfg_container_from_args
from megatron.training.arguments import parse_and_validate_args
from megatron.training.callbacks import CallbackManager
from megatron.training.global_vars import set_run_config
from torch.distributed.checkpoint import FileSystemWriter

VOCABULARY = 64


class Texts(torch.utils.data.Dataset):
    def __init__(self, seed, count):
        self.seed, self.count = seed, count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        generator = torch.Generator().manual_seed(self.seed + index)
        strides = torch.randint(3, (get_args().seq_length + 1,), generator=generator)
        return (index + strides.cumsum(0)) % VOCABULARY


def datasets(counts, vp_stage=None):
    if get_args().dataloader_type == "cyclic":
        counts = [40, 20, 20]
    return [Texts(1000 * number, count) for number, count in enumerate(counts)]


datasets.is_distributed = True


def loss(losses):
    total, tokens = losses.float().sum(), torch.tensor(losses.numel(), device=losses.device)
    return total, tokens.int(), {"lm loss": torch.stack([total.detach(), tokens])}


def may_die(place):
    """Rank 0 dies there once, if the test has asked for that."""
    marker = Path(f"died-{place}")
    is_chosen = place in os.environ.get("DIE_IN", "") and torch.distributed.get_rank() == 0
    if is_chosen and not marker.exists():
        marker.touch()
        os.kill(os.getpid(), signal.SIGKILL)


def finish_writing(*arguments, finish=FileSystemWriter.finish, **keywords):
    may_die("save")
    return finish(*arguments, **keywords)


def forward(batches, model):
    if torch.distributed.get_world_size() < int(os.environ.get("SLOW_BELOW", "0")):
        time.sleep(0.5)  # So that the job lasts until its lost workers have started again.
    if not model.training:
        may_die("evaluation")
    text = next(batches).cuda()
    # Without Transformer Engine, each context-parallel rank attends only within its own part.
    length = (text.shape[1] - 1) // mpu.get_context_parallel_world_size()
    first = length * mpu.get_context_parallel_rank()
    text = text[:, first : first + length + 1]
    positions = torch.arange(first, first + length, device=text.device).expand(len(text), -1)
    mask = torch.ones(1, 1, length, length, dtype=torch.bool, device=text.device).triu(1)
    return model(text[:, :-1], positions, mask, labels=text[:, 1:].contiguous()), loss


def on_step_end(context):
    context.user_state["ends"] = context.user_state.get("ends", 0) + 1


def share_table(context):
    """A start-up collective whose result has the size of the embedding, and is no weight."""
    embedding = next(e for e in context.model[0].parameters() if hasattr(e, "shared_embedding"))
    torch.distributed.all_reduce(torch.ones_like(embedding))


def make_attention(self, config, *arguments, make=DotProductAttention.__init__, **keywords):
    """Megatron's own attention refuses context parallelism. See `forward`."""
    config = copy.copy(config)
    config.context_parallel_size = 1
    make(self, config, *arguments, **keywords)


DotProductAttention.__init__ = make_attention
FileSystemWriter.finish = finish_writing
callbacks = CallbackManager()
if os.environ.get("COUNT_STEPS"):
    callbacks.register("on_train_step_end", on_step_end)
if "log" in os.environ.get("DIE_IN", ""):
    callbacks.register("on_log", lambda _: may_die("log"))
if os.environ.get("SHARE_TABLE"):
    callbacks.register("on_data_init_start", share_table)
config = pretrain_cfg_container_from_args(parse_and_validate_args())
set_run_config(config)
pretrain(config, datasets, ModelType.encoder_or_decoder, forward, callbacks=callbacks)

model = callbacks.callback_context.model
weights = torch.cat(
    [p.detach().float().flatten().cpu() for each in model for p in each.parameters()]
)
place = mpu.get_tensor_model_parallel_rank(), mpu.get_pipeline_model_parallel_rank()
place += (mpu.get_expert_model_parallel_rank(),)
result = place, weights, callbacks.user_state, torch.distributed.get_world_size()
torch.save(result, f"rank-{torch.distributed.get_rank()}.pt")
if torch.distributed.get_rank() == 0:  # For `regroup chaos --result digest`.
    Path("digest").write_text(hashlib.sha256(weights.numpy().tobytes()).hexdigest())
