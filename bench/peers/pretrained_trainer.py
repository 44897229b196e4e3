"""Fine-tunes a pretrained model with Hugging Face's Trainer, for ever, and prints a line a step.

    pretrained_trainer.py MODEL_FOLDER TEXT SAVE_EVERY

It knows nothing of Regroup, and resumes from Trainer's last checkpoint if there is one.
"""

import json
import os
import sys
import time
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.trainer_utils import get_last_checkpoint

LENGTH = 32


class Log(transformers.TrainerCallback):  # type: ignore[misc]
    def on_optimizer_step(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        line = {"step": state.global_step + 1, "rank": args.process_index}
        sys.stdout.write(json.dumps(line | {"pid": os.getpid(), "time": time.monotonic()}) + "\n")
        sys.stdout.flush()


def main(folder: str, text: str, save_every: str) -> None:
    arguments = transformers.TrainingArguments(
        "out",
        use_cpu=True,
        max_steps=10**6,
        per_device_train_batch_size=2,
        save_steps=int(save_every),
        save_total_limit=2,
        ddp_find_unused_parameters=False,
        disable_tqdm=True,
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokens = torch.tensor(tokenizer(Path(text).read_text("utf-8"), verbose=False).input_ids)
    samples = [{"input_ids": row, "labels": row} for row in tokens.unfold(0, LENGTH, LENGTH)]
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    trainer = transformers.Trainer(model, arguments, train_dataset=samples, callbacks=[Log()])
    os.makedirs("out", exist_ok=True)  # Trainer does so on rank 0 alone, which may come later.
    trainer.train(resume_from_checkpoint=get_last_checkpoint("out"))


if __name__ == "__main__":
    main(*sys.argv[1:])
