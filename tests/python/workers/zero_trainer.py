"""A `Trainer` script with DeepSpeed. usage: zero_trainer.py STAGE."""

import json
import sys

import accelerate
import torch
import transformers
from common import digest, report
from deepspeed import ops

TOKENS = torch.randint(1, 32, (58, 12), generator=torch.Generator().manual_seed(0))
ROWS = [{"input_ids": row, "labels": row} for row in TOKENS]


class Reporter(transformers.TrainerCallback):
    def on_log(self, args, state, control, logs, **_):
        if state.is_world_process_zero:
            with open("records", "a") as file:
                kept = {k: v for k, v in logs.items() if not k.endswith(("runtime", "second"))}
                print(json.dumps(kept), file=file)


ops.__compatible_ops__.clear()  # Or it would compile an all_reduce of its own.
# Accelerate takes DeepSpeed only if it is not told to use the CPU, and only then finds other ranks.
prepare = accelerate.PartialState._prepare_backend
accelerate.PartialState._prepare_backend = lambda own, _, *rest: prepare(own, True, *rest)
AUTOMATIC = ("train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping")
config = dict.fromkeys(AUTOMATIC, "auto") | {"zero_optimization": {"stage": int(sys.argv[1])}}

torch.manual_seed(0)
sizes = {"vocab_size": 32, "n_positions": 16, "n_embd": 8, "n_layer": 2, "n_head": 2}
model = transformers.GPT2LMHeadModel(
    transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
)
arguments = transformers.TrainingArguments(
    "out",
    num_train_epochs=2,
    per_device_train_batch_size=2,
    gradient_accumulation_steps=3,
    learning_rate=0.01,
    warmup_steps=2,
    eval_strategy="steps",
    eval_steps=3,
    save_steps=3,
    logging_steps=1,
    optim="adamw_torch",
    report_to="none",
    disable_tqdm=True,
    deepspeed=config,
)
trainer = transformers.Trainer(model, arguments, None, ROWS[:44], ROWS[46:], callbacks=[Reporter()])
trainer.train()
loss = trainer.evaluate()["eval_loss"]
trainer.save_model()
report(bits=digest(loss, trainer.state.global_step))
