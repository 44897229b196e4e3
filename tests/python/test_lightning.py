"""Lightning scripts end where they do on Gloo, through faults."""

import csv
import dataclasses
import functools

import lightning
import pytest
import torch
import torch.distributed as dist
import torchmetrics
from audited import verdicts
from forked_jobs import may_die
from framework_jobs import files, on_gloo, protected, replaced, shrunk
from lightning.pytorch import callbacks, loggers
from loops import adam, finish, make_net, weights
from torch.utils.data import DataLoader, IterableDataset

DATA = torch.randn(72, 3, generator=torch.Generator().manual_seed(1))


class Stream(IterableDataset):
    def __iter__(self):
        return iter(DATA[:60][dist.get_rank() :: dist.get_world_size()])


class Module(lightning.LightningModule):
    def __init__(self, dropout, by_metric):
        super().__init__()
        self.net, self.dropout = make_net(), torch.nn.Dropout(dropout)
        self.error, self.by_metric = torchmetrics.MeanAbsoluteError(), by_metric
        self.sizes, self.validated = [], 0

    def training_step(self, x, _):
        loss = (self.net(self.dropout(x)) - x[:, :1]).square().mean()
        self.log("loss", loss, on_step=False, on_epoch=True, sync_dist=True)
        self.log("rate", self.optimizers().param_groups[0]["lr"])
        return loss

    def validation_step(self, x, index):
        self.error(self.net(x), x[:, :1].contiguous())
        self.log("error", self.error)
        self.sizes.append(len(x))
        may_die(f"{self.global_rank} validating {self.current_epoch}.{index}")

    def on_validation_epoch_end(self):
        if not self.trainer.sanity_checking:
            self.validated += self.all_gather(sum(self.sizes)).sum().item()
        self.sizes.clear()

    test_step = validation_step

    def configure_optimizers(self):
        optimizer, schedulers = adam(self.parameters()), torch.optim.lr_scheduler
        schedule = {"scheduler": schedulers.ExponentialLR(optimizer, 0.9), "interval": "step"}
        if self.by_metric:
            plateau = schedulers.ReduceLROnPlateau(optimizer, "max", patience=0)
            schedule = {"scheduler": plateau, "monitor": "error"}
        return {"optimizer": optimizer, "lr_scheduler": schedule}


class Checkpoint(callbacks.ModelCheckpoint):
    def _save_checkpoint(self, trainer, path):
        super()._save_checkpoint(trainer, path)
        may_die(f"{trainer.global_rank} saving {trainer.global_step}")


class EndOfBatch(lightning.Callback):
    def __init__(self):
        self.batches = 0

    def on_train_batch_end(self, trainer, module, outputs, batch, index):
        may_die(f"{trainer.global_rank} ending {trainer.fit_loop.total_batch_idx}")
        assert outputs["loss"] > 0 and len(batch) == 3
        self.batches += 1
        module.log("batches", float(self.batches), sync_dist=True)


@dataclasses.dataclass
class Script:
    dropout: float = 0.0
    settings: dict = dataclasses.field(default_factory=dict)
    saving: dict = dataclasses.field(default_factory=lambda: {"monitor": "error", "save_top_k": 2})
    callbacks: tuple = ()
    is_stream: bool = False
    by_metric: bool = False
    resume: object = None
    world: int = 2

    def __call__(self):
        module = Module(self.dropout, self.by_metric)
        settings = {
            "accelerator": "cpu",
            "devices": self.world,
            "strategy": "ddp",
            "max_epochs": 3,
            "accumulate_grad_batches": 3,
            "gradient_clip_val": 0.5,
            "log_every_n_steps": 2,
            "logger": loggers.CSVLogger("out", flush_logs_every_n_steps=1),
            "callbacks": [Checkpoint(**self.saving), *(each() for each in self.callbacks)],
        }
        trainer = lightning.Trainer(**settings | self.settings)
        data = DataLoader(Stream(), 3) if self.is_stream else DataLoader(DATA[:60], 3, shuffle=True)
        trainer.fit(module, data, DataLoader(DATA[60:], 2), ckpt_path=self.resume)
        tested = trainer.test(module, DataLoader(DATA[60:], 2))
        trainer.save_checkpoint("out/final.ckpt")
        return weights(module), trainer.global_step, module.validated, tested


SCRIPTS = {
    "plain": Script(),
    "stream": Script(is_stream=True),
    "by steps": Script(
        settings={"max_steps": 9, "val_check_interval": 4}, saving={"every_n_train_steps": 2}
    ),
    "plateau": Script(by_metric=True),
    "early stopping": Script(
        settings={"max_epochs": 9},
        callbacks=(functools.partial(callbacks.EarlyStopping, "error", 10.0, 2),),
    ),
    "hook after each batch": Script(callbacks=(EndOfBatch,)),
    "reloading": Script(settings={"reload_dataloaders_every_n_epochs": 1}),
}


def logged(folder):
    [path] = folder.rglob("metrics.csv")
    with path.open() as file:
        return [{k: float(v) for k, v in row.items() if v} for row in csv.DictReader(file)]


def compare(tmp_path, script, run, *faults, tolerance=0.0):
    wanted = on_gloo(tmp_path / "gloo", script, script.world)
    outcome = run(tmp_path / "ours", script, *faults, world=script.world)
    close = functools.partial(torch.testing.assert_close, rtol=tolerance, atol=tolerance)
    for result in outcome.results:
        close(result, wanted)
    assert files(tmp_path / "ours/out") == files(tmp_path / "gloo/out")
    return logged(tmp_path / "ours"), logged(tmp_path / "gloo")


def test_a_passing_nan_leaves_no_trace(tmp_path):
    ours, theirs = compare(tmp_path, Script(dropout=0.2), replaced, "glitch@step=3,error=nan")
    assert ours == theirs


class BadBatch(lightning.Callback):
    def on_train_batch_start(self, trainer, module, batch, index):
        if trainer.current_epoch == 0 and (batch == DATA[7]).all(1).any():
            batch.fill_(float("nan"))


def test_a_bad_batch_is_skipped(tmp_path):
    outcome = replaced(tmp_path, Script(dropout=0.2, callbacks=(BadBatch,)))
    assert [name for name, _, _ in verdicts(outcome)] == ["bad data"]
    assert all(each.isfinite().all() for each in outcome.results[0][0])


@pytest.mark.parametrize("name", SCRIPTS)
def test_replacements_give_the_bits_of_gloo_even_with_dropout(tmp_path, name):
    script = dataclasses.replace(SCRIPTS[name], dropout=0.2)
    faults = "kill@rank=1,step=3", "kill@rank=0,step=6,op=all_reduce"
    ours, theirs = compare(tmp_path, script, replaced, *faults)
    assert ours == theirs


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_shrink_keeps_the_samples_and_the_numbers(tmp_path, name):
    logs = compare(tmp_path, SCRIPTS[name], shrunk, "kill@rank=0,step=5", tolerance=1e-5)
    torch.testing.assert_close(*logs, rtol=1e-5, atol=1e-5)


def test_ranks_with_fewer_slots_pad_their_passes(tmp_path):
    compare(tmp_path, Script(world=3), shrunk, "kill@rank=1,step=2", tolerance=1e-5)


@pytest.mark.parametrize(
    "death", ["1 validating 1.1", "0 validating 2.2", "0 saving 8", "1 ending 5"]
)
def test_a_fault_between_steps(tmp_path, death):
    script = Script(0.2, callbacks=(EndOfBatch,))
    ours, theirs = compare(tmp_path, script, replaced, f"die@{death}")
    assert ours == theirs


def test_a_fault_in_the_sanity_check(tmp_path):
    compare(tmp_path, Script(0.2), replaced, "die@1 validating 0.1")


def test_resuming_from_a_checkpoint_of_lightnings(tmp_path):
    on_gloo(tmp_path / "first", Script(settings={"max_epochs": 1}))
    script = Script(resume=tmp_path / "first/out/final.ckpt", settings={"max_epochs": 4})
    ours, theirs = compare(tmp_path, script, replaced, "kill@rank=0,step=3")
    assert ours == theirs


def test_two_fits_in_one_script(tmp_path):
    def script():
        return [Script(0.2)(), Script(0.2)()]

    wanted = on_gloo(tmp_path / "gloo", script)
    outcome = replaced(tmp_path / "ours", script, "kill@rank=1,step=15")
    for first, second in outcome.results:
        torch.testing.assert_close([first[:2], second], [wanted[0][:2], wanted[1]], rtol=0, atol=0)


def test_manual_optimization_says_that_it_is_not_protected(tmp_path):
    class Manual(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net, self.automatic_optimization = make_net(), False

        def training_step(self, x):
            self.manual_backward(self.net(x).mean())
            self.optimizers().step()

        def configure_optimizers(self):
            return adam(self.parameters())

    def script():
        trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_steps=2)
        trainer.fit(Manual(), DataLoader(DATA, 3))

    assert "NOT protected" in finish(tmp_path, protected(script, 2), 2).log
