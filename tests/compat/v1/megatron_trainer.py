"""Frozen: every later release must pass this file as it is.

It resumes from megatron.tar.gz, a checkpoint of step 12 with the state of Megatron-LM's pretrain(),
and must end on the weights in the archive's stock.pt. Two ranks wrote each, the second on Gloo and
without Regroup's adapter:

    regroup run -n 2 --checkpoint-dir saved --checkpoint-keep 1 -- python megatron_trainer.py make
    regroup run -n 2 -- python megatron_trainer.py stock

It needs megatron-core 0.21 and tests/python/workers on its path.
"""

import os
import sys

import torch
import without_cuda

SAVED_STEP, LAST_STEP, VOCABULARY, LENGTH = 12, 20, 16, 4
mode = sys.argv[1:]
sys.argv[1:] = f"""--num-layers 1 --hidden-size 8 --num-attention-heads 2 --seq-length {LENGTH}
    --max-position-embeddings {LENGTH} --tokenizer-type NullTokenizer --vocab-size {VOCABULARY}
    --make-vocab-size-divisible-by 1 --transformer-impl local --no-persist-layer-norm
    --no-gradient-accumulation-fusion --no-masked-softmax-fusion --no-rope-fusion
    --hidden-dropout 0 --attention-dropout 0 --micro-batch-size 1 --global-batch-size 4
    --train-iters {LAST_STEP} --lr 0.01 --lr-decay-style cosine --adam-eps 1e-4 --log-interval 5
    --eval-interval 100 --eval-iters 0 --num-workers 0 --no-one-logger --use-distributed-optimizer
    --distributed-backend gloo""".split()
os.environ.update(CUDA_DEVICE_MAX_CONNECTIONS="1", CUDA_VISIBLE_DEVICES="", TORCHDYNAMO_DISABLE="1")
if mode != ["stock"]:
    import regroup.auto
    import regroup.torch
without_cuda.install_for_pretrain()

from megatron.core.enums import ModelType
from megatron.training import pretrain
from megatron.training.argument_utils import pretrain_cfg_container_from_args
from megatron.training.arguments import parse_and_validate_args
from megatron.training.callbacks import CallbackManager
from megatron.training.global_vars import set_run_config

steps = []


def datasets(counts, vp_stage=None):
    numbers = torch.arange(counts[0])[:, None]
    return list((numbers + torch.arange(LENGTH + 1) * (numbers % 3)) % VOCABULARY), None, None


def loss(losses):
    total, tokens = losses.sum(), torch.tensor(losses.numel())
    return total, tokens.int(), {"lm loss": torch.stack([total.detach(), tokens])}


def forward(batches, model):
    if mode != ["stock"]:
        steps.append(regroup.torch.job().step + 1)
    if mode == ["make"] and steps[-1] > SAVED_STEP:
        regroup.torch.job().request_stop("the sample is made")
    text = next(batches)
    mask = torch.ones(1, 1, LENGTH, LENGTH, dtype=torch.bool).triu(1)
    return model(text[:, :-1], torch.arange(LENGTH)[None], mask, labels=text[:, 1:]), loss


datasets.is_distributed = True
callbacks = CallbackManager()
config = pretrain_cfg_container_from_args(parse_and_validate_args())
set_run_config(config)
pretrain(config, datasets, ModelType.encoder_or_decoder, forward, callbacks=callbacks)

weights = torch.nn.utils.parameters_to_vector(callbacks.callback_context.model[0].parameters())
if mode != ["stock"]:
    torch.testing.assert_close(weights.detach(), torch.load("stock.pt"), atol=1e-4, rtol=0)
    assert steps[0] == SAVED_STEP + 1
    os.write(1, b"passed\n")
elif torch.distributed.get_rank() == 0:
    torch.save(weights.detach(), "stock.pt")
