"""Fine-tunes a language model on a text file with Hugging Face's Trainer. It knows nothing of
Regroup.

    pip install torch transformers accelerate
    regroup run --auto --nproc-per-node 2 examples/torch/trainer.py README.md
"""

import argparse
import os
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments


def main() -> None:
    parser = argparse.ArgumentParser(description="Fine-tunes a language model on a text file.")
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--length", type=int, default=64, help="tokens in a sample")
    parser.add_argument("--output", default="finetuned")
    options = parser.parse_args()

    arguments = TrainingArguments(
        options.output,
        max_steps=options.steps,
        per_device_train_batch_size=2,
        logging_steps=5,
        save_strategy="no",
        ddp_find_unused_parameters=False,
        use_cpu=not torch.cuda.is_available(),
    )
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    text = options.text.read_text(encoding="utf-8-sig", errors="replace")
    tokens = torch.tensor(tokenizer(text, verbose=False).input_ids)
    if len(tokens) < options.length:
        parser.error(
            f"{options.text} has {len(tokens)} tokens, and a sample needs {options.length}"
        )
    rows = tokens.unfold(0, options.length, options.length)
    samples = [{"input_ids": row, "labels": row} for row in rows]

    model = AutoModelForCausalLM.from_pretrained(options.model)
    trainer = Trainer(model, arguments, train_dataset=samples, processing_class=tokenizer)
    print(f"process {os.getpid()} is training")
    trainer.train()
    trainer.save_model()


if __name__ == "__main__":
    main()
