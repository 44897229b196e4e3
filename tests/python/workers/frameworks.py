"""An unchanged script for the framework that its argument names, on the device of the tests."""

import os
import sys

import torch
from common import DEVICE, digest, report

TOKENS = torch.randint(1, 64, (96, 12), generator=torch.Generator().manual_seed(0))


def gpt():
    import transformers

    torch.manual_seed(0)
    sizes = {"vocab_size": 64, "n_positions": 16, "n_embd": 32, "n_layer": 2, "n_head": 2}
    config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
    config._attn_implementation = "eager"
    return transformers.GPT2LMHeadModel(config)


def with_trainer(**settings):
    import transformers

    arguments = transformers.TrainingArguments(
        "out",
        use_cpu=DEVICE == "cpu",
        max_steps=10,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        learning_rate=0.01,
        logging_steps=2,
        save_strategy="no",
        report_to="none",
        **settings,
    )
    model, rows = gpt(), [{"input_ids": row, "labels": row} for row in TOKENS]
    transformers.Trainer(model, arguments, train_dataset=rows).train()
    return model


def with_lightning():
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = gpt()

        def training_step(self, batch, _):
            loss = self.model(batch, labels=batch).loss
            self.log("loss", loss)
            return loss

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), lr=0.01)

    module = Module()
    trainer = lightning.Trainer(
        accelerator=DEVICE,
        devices=1,
        num_nodes=int(os.environ["WORLD_SIZE"]),
        strategy="ddp",
        precision="16-mixed" if DEVICE == "cuda" else "32",
        max_steps=10,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    trainer.fit(module, torch.utils.data.DataLoader(TOKENS, batch_size=2))
    return module


SCRIPTS = {
    "trainer": lambda: with_trainer(bf16=DEVICE == "cuda"),
    "trainer-float16": lambda: with_trainer(fp16=True),
    "trainer-fsdp2": lambda: with_trainer(fsdp=True, fsdp_config={"version": 2}),
    "lightning": with_lightning,
}
os.environ.update(LOCAL_RANK="0", LOCAL_WORLD_SIZE="1", GROUP_RANK=os.environ["RANK"])
weights = [getattr(each, "to_local", each.detach)() for each in SCRIPTS[sys.argv[1]]().parameters()]
report(rank=torch.distributed.get_rank(), bits=digest(weights))
