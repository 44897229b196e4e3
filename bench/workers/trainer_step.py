"""Times the steps of a stock Hugging Face or Lightning script, and can write its final weights.

It knows nothing of Regroup. Run it under `torchrun`, and under `regroup run --auto`.
"""

import argparse
import hashlib
import itertools
import json
import statistics
import time
from pathlib import Path
from typing import Any

import torch
import transformers

_LENGTH = 64


def make_model(width: int) -> Any:
    torch.manual_seed(0)
    sizes = {"n_embd": width, "n_layer": 2, "n_head": 4, "n_positions": _LENGTH, "vocab_size": 256}
    config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
    return transformers.GPT2LMHeadModel(config)


def with_transformers(model: Any, rows: list[Any], options: argparse.Namespace) -> None:
    arguments = transformers.TrainingArguments(
        "out",
        use_cpu=True,
        max_steps=options.steps,
        per_device_train_batch_size=options.batch,
        logging_steps=10,
        eval_strategy="steps",
        eval_steps=options.save_every,
        save_steps=options.save_every,
        save_total_limit=2,
        disable_tqdm=True,
    )
    transformers.Trainer(model, arguments, None, rows, rows[:8]).train()


def with_lightning(model: Any, rows: list[Any], options: argparse.Namespace) -> None:
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def training_step(self, batch: Any) -> Any:
            return self.model(**batch).loss

        def validation_step(self, batch: Any) -> None:
            self.log("loss", self.model(**batch).loss, sync_dist=True)

        def configure_optimizers(self) -> Any:
            return torch.optim.AdamW(self.parameters())

    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=2,
        strategy="ddp",
        max_steps=options.steps,
        val_check_interval=options.save_every,
        check_val_every_n_epoch=None,
        enable_progress_bar=False,
    )
    loader = torch.utils.data.DataLoader
    trainer.fit(Module(), loader(rows, options.batch, shuffle=True), loader(rows[:8], 4))


def main() -> None:
    parser = argparse.ArgumentParser(description="Times the steps of a stock trainer on two ranks.")
    parser.add_argument("framework", choices=["transformers", "lightning"])
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--width", type=int, default=256)
    parser.add_argument("--batch", type=int, default=16)
    parser.add_argument("--save-every", type=int, default=1000)
    parser.add_argument("--result", type=Path, help="gets a digest of the final weights")
    options = parser.parse_args()

    model, starts = make_model(options.width), []
    model.register_forward_pre_hook(lambda *_: starts.append(time.perf_counter()))
    rows = [{"input_ids": each, "labels": each} for each in torch.randint(256, (1000, _LENGTH))]
    train = with_lightning if options.framework == "lightning" else with_transformers
    train(model, rows, options)
    if torch.distributed.get_rank() != 0:
        return
    if options.result:
        weights = b"".join(each.detach().numpy().tobytes() for each in model.parameters())
        options.result.write_text(hashlib.sha256(weights).hexdigest())
    else:
        times = [later - earlier for earlier, later in itertools.pairwise(starts[5:])]
        print(json.dumps({"step_ms": 1e3 * statistics.median(times)}))


if __name__ == "__main__":
    main()
