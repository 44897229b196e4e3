"""Lightning scripts end where they do on Gloo, through faults."""

import csv
import dataclasses
import functools

import forked_jobs
import lightning
import pytest
import torch
import torch.distributed as dist
import torchmetrics
from audited import verdicts
from forked_jobs import may_die
from framework_jobs import KEEPING, files, on_gloo, protected, replaced, shrunk, stopped
from lightning.pytorch import callbacks, loggers
from loops import adam, make_net, refusal, shards, weights
from torch.distributed.fsdp import fully_shard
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
    module: type = Module

    def __call__(self):
        module = self.module(self.dropout, self.by_metric)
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


def test_audits_call_the_body_and_leave_no_trace(tmp_path):
    script = Script(dropout=0.2, settings={"max_epochs": 2}, world=3)
    faults = "miscompute@rank=1,step=5", "miscompute@rank=1,generation=1"

    def run(*arguments, **keywords):
        outcome = replaced(*arguments, **keywords, spares=2, variables={"REGROUP_AUDIT_EVERY": 1})
        assert verdicts(outcome) == [("bad device", 5, 1)] * 2
        return outcome

    torch.testing.assert_close(*compare(tmp_path, script, run, *faults, tolerance=1e-5))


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


@pytest.mark.parametrize(
    ("epochs", "faults", "steps"),
    [(1, [], 6), (2, [], 5), (2, ["kill@rank=0,step=3,point=vote", "kill@rank=1,step=4"], 5)],
)
def test_the_later_of_two_checkpoints_wins(tmp_path, epochs, faults, steps):
    """An epoch has 4 steps. Regroup's checkpoint is of the job's step 2, Lightning's step 6.
    Loading Lightning's takes one step of the job's."""
    for each in {1, epochs}:
        on_gloo(tmp_path / str(each), Script(settings={"max_epochs": each}))
    stopped(
        tmp_path / "ours", Script(0.2, resume=tmp_path / "1/out/final.ckpt"), "kill@step=3,rank=1"
    )
    script = Script(0.2, resume=tmp_path / f"{epochs}/out/final.ckpt")
    outcome = replaced(tmp_path / "ours", script, *faults, variables=KEEPING)
    assert len(outcome.journal.steps) == steps
    wanted = on_gloo(tmp_path / "gloo", script)
    torch.testing.assert_close(outcome.results, [wanted] * 2, rtol=0, atol=0)


def test_a_job_that_resumes_takes_the_scripts_new_limit(tmp_path):
    stopped(tmp_path / "ours", Script(0.2, {"max_epochs": 2}), "kill@step=3,rank=1")
    outcome = replaced(tmp_path / "ours", Script(0.2), variables=KEEPING)
    wanted = on_gloo(tmp_path / "gloo", Script(0.2))
    torch.testing.assert_close(outcome.results, [wanted] * 2, rtol=0, atol=0)


class Gan(Module):
    def __init__(self, dropout, _):
        super().__init__(dropout, False)
        self.critic = torch.nn.Sequential(
            torch.nn.Linear(1, 4), torch.nn.Tanh(), torch.nn.Linear(4, 1)
        )
        self.automatic_optimization = False

    def forward(self, x):
        return self.net(self.dropout(x))

    def training_step(self, x, _):
        for_net, for_critic = self.optimizers()
        with self.toggled_optimizer(for_net):
            loss = -self.critic(self(x)).mean()
            self.manual_backward(loss)
            for_net.step()
            for_net.zero_grad()
        may_die(f"{self.global_rank} between steps {self.global_step}")
        with self.toggled_optimizer(for_critic):
            for_critic.zero_grad()
            self.manual_backward((self.critic(self(x)) - self.critic(x[:, :1])).mean())
            for_critic.step()
        self.lr_schedulers().step()
        self.log("loss", loss, sync_dist=True)
        return loss

    def configure_optimizers(self):
        optimizers = [adam(self.net.parameters()), adam(self.critic.parameters())]
        return optimizers, [torch.optim.lr_scheduler.ExponentialLR(optimizers[0], 0.9)]


class Accumulating(Module):
    steps_at_the_end = True

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.register_buffer("scale", torch.ones(1))  # DDP broadcasts it before a pass.
        self.automatic_optimization = False

    def forward(self, x):
        return self.net(self.dropout(x)) * self.scale

    def on_train_batch_start(self, *_):
        may_die(f"{self.global_rank} in batch {self.trainer.fit_loop.total_batch_idx}")

    def training_step(self, x, index):
        is_due = index % 3 == 2 or (self.steps_at_the_end and self.trainer.is_last_batch)
        with self.optimizers().toggle_model(sync_grad=is_due):
            self.manual_backward((self(x) - x[:, :1]).square().mean())
        if is_due:
            self.optimizers().step()
            self.optimizers().zero_grad()


MANUAL = {"accumulate_grad_batches": 1, "gradient_clip_val": None, "max_epochs": 2}
GAN = Script(
    settings=MANUAL | {"strategy": "ddp_find_unused_parameters_true"},
    callbacks=(EndOfBatch,),
    module=Gan,
)


@pytest.mark.parametrize(
    ("script", "faults"),
    [
        (GAN, ["die@1 between steps 1", "die@0 between steps 25", "kill@rank=1,step=5"]),
        (
            Script(settings=MANUAL | {"val_check_interval": 4}, module=Accumulating),
            ["die@1 in batch 5", "die@0 in batch 16"],
        ),
    ],
)
def test_manual_optimization_gives_the_bits_of_gloo(tmp_path, script, faults):
    ours, theirs = compare(tmp_path, dataclasses.replace(script, dropout=0.2), replaced, *faults)
    assert ours == theirs


def test_manual_optimization_waits_until_a_smaller_job_has_grown(tmp_path):
    elastic = functools.partial(replaced, strategies="elastic-training")
    ours, theirs = compare(tmp_path, GAN, elastic, "die@0 between steps 7")
    assert ours == theirs and "waits for replacements" in (tmp_path / "ours/log0").read_text()


def test_manual_optimization_saves_if_no_replacement_comes(tmp_path):
    variables = KEEPING | {"REGROUP_JOIN_TIMEOUT": "5s"}
    launch = forked_jobs.Launch(2, ["die@1 between steps 7"], variables=variables)
    outcome = forked_jobs.run(tmp_path / "ours", protected(GAN, 2), launch)
    assert outcome.status == 75 and "needs 2 ranks" in outcome.log
    resumed = replaced(tmp_path / "ours", GAN, variables=KEEPING)
    wanted = on_gloo(tmp_path / "gloo", GAN)
    torch.testing.assert_close(resumed.results, [wanted] * 2, rtol=0, atol=0)


def test_gradients_that_a_fault_would_lose_are_refused(tmp_path):
    class Carrying(Accumulating):
        steps_at_the_end = False

    script = Script(settings=MANUAL | {"limit_val_batches": 0}, saving={}, module=Carrying)
    assert "also when self.trainer.is_last_batch" in refusal(tmp_path, protected(script, 2), 2)


class Sharded(Module):
    def configure_model(self):
        if not hasattr(self.net, "reshard"):
            fully_shard(self.net, mesh=self.device_mesh["data_parallel"])


def test_workers_that_take_turns_as_rank_zero_keep_each_others_columns(tmp_path):
    def program():
        lightning.Trainer(accelerator="cpu", logger=False)
        first, second = (loggers.CSVLogger("out", version=0).experiment for _ in range(2))
        for step, (writer, name) in enumerate([(first, "b"), (second, "a"), (first, "b")]):
            writer.log_metrics({name: 0.5}, step)
            writer.save()
        return True

    replaced(tmp_path, program, world=1)
    assert logged(tmp_path) == [{name: 0.5, "step": step} for step, name in enumerate("bab")]


def sharded():
    strategy = lightning.pytorch.strategies.ModelParallelStrategy(2, 1)
    module = Sharded(0.2, False)
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=2,
        strategy=strategy,
        max_epochs=3,
        accumulate_grad_batches=3,
        log_every_n_steps=2,
        logger=loggers.CSVLogger("out", flush_logs_every_n_steps=1),
        callbacks=[Checkpoint(monitor="error", save_top_k=2)],
    )
    trainer.fit(module, DataLoader(DATA[:60], 3, shuffle=True), DataLoader(DATA[60:], 2))
    return dist.get_rank(), shards(module), trainer.global_step, module.validated


def test_fsdp2_gives_the_bits_of_gloo_through_replacements(tmp_path):
    wanted = on_gloo(tmp_path / "gloo", sharded)
    faults = "kill@rank=1,step=3", "kill@rank=0,step=7,op=all_gather"
    outcome = replaced(tmp_path / "ours", sharded, *faults)
    torch.testing.assert_close(min(outcome.results), wanted, atol=0, rtol=0)
    assert files(tmp_path / "ours/out") == files(tmp_path / "gloo/out")
    assert logged(tmp_path / "ours") == logged(tmp_path / "gloo")
