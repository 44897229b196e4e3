"""Fine-tunes a language model on a text file, and goes on if a worker dies:

    REGROUP_INJECT=kill@rank=1,step=5 regroup run -n 3 -- python finetune.py text.txt

With `--backend gloo`, under torchrun, it is the plain DDP script that it began as.
"""

import argparse
import hashlib
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import regroup.torch


class Tiny(nn.Module):
    """One transformer layer over bytes, for trying this out with no download."""

    def __init__(self, length: int, width: int = 64) -> None:
        super().__init__()
        self.tokens = nn.Embedding(256, width)
        self.positions = nn.Parameter(torch.zeros(length, width))
        self.layer = nn.TransformerEncoderLayer(width, 4, 4 * width, batch_first=True)
        self.head = nn.Linear(width, 256)

    def forward(self, tokens: torch.Tensor) -> tuple[torch.Tensor]:
        mask = nn.Transformer.generate_square_subsequent_mask(tokens.shape[1])
        return (self.head(self.layer(self.tokens(tokens) + self.positions, mask, is_causal=True)),)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name, folder, or tiny")
    parser.add_argument("--backend", default="regroup", choices=["regroup", "gloo"])
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--batch", type=int, default=4, help="sequences for each worker")
    parser.add_argument("--length", type=int, default=64, help="tokens in a sequence")
    parser.add_argument("--lr", type=float, default=5e-5)
    parser.add_argument("--no-dropout", action="store_true", help="to compare jobs of two sizes")
    return parser.parse_args()


def load(arguments: argparse.Namespace) -> tuple[nn.Module, TensorDataset]:
    text = arguments.text.read_text(errors="replace")
    if arguments.model == "tiny":
        torch.manual_seed(0)
        model, tokens = Tiny(arguments.length), list(text.encode())
    else:
        from transformers import AutoModelForCausalLM, AutoTokenizer

        model = AutoModelForCausalLM.from_pretrained(arguments.model)
        tokens = AutoTokenizer.from_pretrained(arguments.model).encode(text, verbose=False)
    if len(tokens) <= arguments.length:
        raise regroup.UsageError(f"{arguments.text} has only {len(tokens)} tokens")
    windows = torch.tensor(tokens).unfold(0, arguments.length + 1, arguments.length)
    return model.train(not arguments.no_dropout), TensorDataset(windows)


def main() -> None:
    arguments = parse_arguments()
    # Load before joining, so that a spare is ready by the time it is needed.
    model, dataset = load(arguments)
    dist.init_process_group(arguments.backend)
    training = regroup.torch.Training() if arguments.backend == "regroup" else None
    model = DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=arguments.lr)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, arguments.steps)
    sampler = DistributedSampler(dataset)
    loader = DataLoader(dataset, arguments.batch, sampler=sampler, drop_last=True)
    torch.manual_seed(dist.get_rank())  # For dropout.

    def loss_of(windows: torch.Tensor) -> torch.Tensor:
        logits = model(windows[:, :-1])[0]
        return nn.functional.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten())

    def update(number: int, losses: torch.Tensor, microbatches: int) -> None:
        dist.all_reduce(losses)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()  # Under Regroup the ranks vote here, and the rest runs once.
        scheduler.step()
        optimizer.zero_grad()
        if dist.get_rank() == 0:
            loss, ranks = losses.item() / microbatches, dist.get_world_size()
            print(f"step {number}: loss {loss:.6f} on {ranks} ranks", flush=True)

    def train(step: regroup.torch.Step) -> None:
        losses = torch.zeros(())
        for (windows,) in step.batches(loader):  # A survivor may get more than one.
            loss = loss_of(windows)
            step.backward(loss)
            losses += loss.detach()
        update(step.number, losses, step.global_microbatches)

    if training is not None:
        training.protect(model, optimizer, scheduler)
        training.run(arguments.steps, train)
    else:
        steps = iter(range(1, arguments.steps + 1))
        for epoch in range(-(-arguments.steps // len(loader))):
            sampler.set_epoch(epoch)
            for (windows,), number in zip(loader, steps):
                loss = loss_of(windows)
                loss.backward()
                update(number, loss.detach(), dist.get_world_size())
        dist.barrier()  # Gloo's threads must let go of their last tensors before Python exits.

    bits = hashlib.sha256()
    for parameter in model.parameters():
        bits.update(parameter.detach().numpy().tobytes())
    print(f"weights {bits.hexdigest()[:16]}", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    regroup.guarded_main(main)
