"""Scripts for Hugging Face's libraries end where they do on Gloo, through faults."""

import dataclasses
import functools
import resource
import subprocess
import sys
import types

import accelerate
import datasets
import peft
import pytest
import tokenizers
import torch
import torch.distributed as dist
import transformers
import trl
from accelerate import Accelerator
from audited import verdicts
from forked_jobs import FIXED_SIZE, may_die
from framework_jobs import (
    KEEPING,
    files,
    note,
    on_gloo,
    protected,
    records,
    replaced,
    shrunk,
    stopped,
)
from jobs import BUILD, IS_UNDER_ASAN
from loops import adam, finish, make_net, refusal, shards, weights
from torch.utils.data import DataLoader, IterableDataset
from transformers import EarlyStoppingCallback, GPT2LMHeadModel, Trainer, TrainerCallback
from trl import SFTTrainer

import regroup.torch

TOKENS = torch.randint(1, 32, (58, 12), generator=torch.Generator().manual_seed(0))
# Training rows differ in how many tokens count, so a mean of means would be wrong. The rows for
# evaluation do not, because the stock Trainer then gives a loss that depends on the number of ranks.
ROWS = [
    {"input_ids": row, "labels": row.masked_fill(torch.arange(12) < index % 7 * (index < 46), -100)}
    for index, row in enumerate(TOKENS)
]


class Stream(IterableDataset):
    def __iter__(self):
        return iter(ROWS[:43])


class Reporter(TrainerCallback):
    def __init__(self):
        self.evaluations = 0

    def on_log(self, args, state, control, logs, **_):
        if state.is_world_process_zero:
            note({k: v for k, v in logs.items() if not k.endswith(("runtime", "second"))})

    def on_prediction_step(self, args, state, control, **_):
        may_die(f"{args.process_index} evaluating {state.global_step}")

    def on_evaluate(self, *_, **__):
        self.evaluations += 1

    def on_save(self, args, state, control, **_):
        may_die(f"{args.process_index} saving {state.global_step}")


class Communicating(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        dist.barrier()
        control.should_training_stop |= state.global_step == 7


def masking(rows):
    """A collator that draws from the global generator, as those for masked language models do."""
    batch = transformers.default_data_collator(rows)
    batch["input_ids"] = batch["input_ids"].masked_fill(torch.rand(batch["labels"].shape) < 0.2, 0)
    return batch


@dataclasses.dataclass
class Script:
    dropout: float = 0.0
    arguments: dict = dataclasses.field(default_factory=dict)
    data: object = None
    collator: object = None
    callbacks: tuple = ()
    sft: bool = False
    resume: object = None

    def __call__(self):
        torch.manual_seed(0)
        rates = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), self.dropout)
        sizes = {"vocab_size": 32, "n_positions": 16, "n_embd": 8, "n_layer": 1, "n_head": 2}
        config = transformers.GPT2Config(**sizes, **rates, bos_token_id=0, eos_token_id=0)
        model = GPT2LMHeadModel(config)
        settings = {
            "use_cpu": True,
            "bf16": False,
            "num_train_epochs": 2,
            "per_device_train_batch_size": 2,
            "per_device_eval_batch_size": 2,
            "gradient_accumulation_steps": 3,
            "learning_rate": 0.01,
            "adam_epsilon": 1e-3,
            "warmup_steps": 2,
            "eval_strategy": "steps",
            "eval_steps": 3,
            "save_steps": 3,
            "logging_steps": 2,
            "report_to": "none",
        }
        reporter = Reporter()
        parts = {"callbacks": [reporter, *(each() for each in self.callbacks)]}
        if self.sft:
            words = tokenizers.models.WordLevel({str(id): id for id in range(32)}, "0")
            tokenizer = transformers.PreTrainedTokenizerFast(
                tokenizer_object=tokenizers.Tokenizer(words), eos_token="0", pad_token="0"
            )
            rows = datasets.Dataset.from_dict({"input_ids": TOKENS.tolist()})
            trainer = SFTTrainer(
                model,
                trl.SFTConfig("out", **settings | self.arguments),
                train_dataset=rows.select(range(46)),
                eval_dataset=rows.select(range(46, 58)),
                processing_class=tokenizer,
                peft_config=peft.LoraConfig(r=2, lora_dropout=self.dropout, fan_in_fan_out=True),
                **parts,
            )
        else:
            arguments = transformers.TrainingArguments("out", **settings | self.arguments)
            trainer = Trainer(
                model, arguments, self.collator, self.data or ROWS[:46], ROWS[46:], **parts
            )
        output = trainer.train(resume_from_checkpoint=self.resume)
        loss = trainer.evaluate()["eval_loss"]
        may_die(f"{dist.get_rank()} at the end")
        trainer.save_model()
        return {
            "weights": shards(trainer.model),
            "numbers": [output.global_step, loss, len(trainer.state.log_history)],
            "evaluations": reporter.evaluations,
        }


BEST = {"load_best_model_at_end": True, "learning_rate": 0.3, "save_total_limit": 1}
SCRIPTS = {
    "plain": Script(),
    "stream": Script(data=Stream(), arguments={"max_steps": 9}),
    "sharded stream": Script(
        data=datasets.Dataset.from_list(ROWS[:44]).to_iterable_dataset(4).shuffle(0),
        arguments={"max_steps": 9, "accelerator_config": {"dispatch_batches": False}},
    ),
    "grouped": Script(arguments={"train_sampling_strategy": "group_by_length"}),
    "own tokens": Script(
        arguments={"average_tokens_across_devices": False, "include_num_input_tokens_seen": "all"}
    ),
    "by epoch": Script(
        arguments={"eval_strategy": "epoch", "save_strategy": "epoch", "eval_on_start": True}
    ),
    "early stopping": Script(
        arguments=BEST | {"num_train_epochs": 9}, callbacks=(EarlyStoppingCallback,)
    ),
    "communicating callback": Script(callbacks=(Communicating,)),
    "sft with lora": Script(sft=True),
}
RANDOM = {
    "masking": Script(collator=masking),
    "bf16": Script(arguments={"bf16": True}),
}


def compare(tmp_path, script, run, tolerance=0.0, world=2):
    wanted = on_gloo(tmp_path / "gloo", script, world)
    outcome = run(tmp_path / "ours", script, world=world)
    close = functools.partial(torch.testing.assert_close, rtol=tolerance, atol=tolerance)
    for result in outcome.results:
        close(result, wanted)
    close(records(tmp_path / "ours"), records(tmp_path / "gloo"))
    ours, theirs = (files(tmp_path / each / "out") for each in ("ours", "gloo"))
    is_kept = lambda name: not tolerance or "rng_state" not in name
    assert list(filter(is_kept, ours)) == list(filter(is_kept, theirs))
    return outcome


def test_the_trainer_redoes_a_nan_and_is_audited(tmp_path):
    def run(folder, script, world):
        faults = ["glitch@rank=0,step=2,error=nan", "kill@rank=2,step=4"]
        faults.append("miscompute@rank=2,generation=1,error=bits")
        return finish(folder, protected(script, world), world, faults, FIXED_SIZE, spares=2)

    outcome = run(tmp_path / "ours", Script(dropout=0.1), 3)
    assert verdicts(outcome) == [("passing fault", 2, 0), ("bad device", 4, 2)]
    calm = replaced(tmp_path / "calm", Script(dropout=0.1), world=3)
    torch.testing.assert_close(outcome.results[0], calm.results[0], rtol=0, atol=0)
    assert records(tmp_path / "ours") == records(tmp_path / "calm")


def test_steps_that_are_redone_after_a_bad_device_are_logged_again(tmp_path):
    settings = {"REGROUP_AUDIT_EVERY": 4, "REGROUP_AUDIT_ROLL_BACK": "on"}
    fault = "miscompute@rank=1,step=2,error=bits"
    outcome = replaced(tmp_path / "ours", Script(), fault, world=3, spares=1, variables=settings)
    assert verdicts(outcome) == [("bad device", 4, 1)]
    replaced(tmp_path / "calm", Script(), world=3)
    ours, calm = records(tmp_path / "ours"), records(tmp_path / "calm")
    assert ours[0] != calm[0] and ours[2:] == calm  # Steps 2 and 3 had a record each.


@pytest.mark.parametrize("name", SCRIPTS | RANDOM)
def test_replacements_give_the_bits_of_gloo_even_with_dropout(tmp_path, name):
    faults = "kill@rank=1,step=3", "kill@rank=0,step=6,op=all_reduce"
    script = dataclasses.replace((SCRIPTS | RANDOM)[name], dropout=0.1)
    compare(tmp_path, script, lambda *job, world: replaced(*job, *faults))


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_shrink_keeps_the_samples_and_the_numbers(tmp_path, name):
    compare(tmp_path, SCRIPTS[name], lambda *job, world: shrunk(*job, "kill@rank=0,step=3"), 1e-4)


@pytest.mark.parametrize("name", ["plain", "own tokens"])
def test_ranks_with_fewer_slots_pad_their_passes(tmp_path, name):
    run = lambda *job, world: shrunk(*job, "kill@rank=1,step=2", world=world)
    compare(tmp_path, SCRIPTS[name], run, 1e-4, world=3)


@pytest.mark.parametrize(
    "death", ["1 evaluating 3", "0 evaluating 6", "0 saving 3", "1 saving 8", "0 at the end"]
)
def test_a_fault_between_steps(tmp_path, death):
    compare(tmp_path, Script(0.1), lambda *job, world: replaced(*job, f"die@{death}"))


def test_resuming_from_a_checkpoint_of_the_trainers(tmp_path):
    on_gloo(tmp_path / "first", Script(0.1))
    script = Script(0.1, resume=str(tmp_path / "first/out/checkpoint-3"))
    compare(tmp_path, script, lambda *job, world: replaced(*job, "kill@rank=0,step=3"))


def test_resuming_from_a_checkpoint_of_regroups(tmp_path):
    wanted = on_gloo(tmp_path / "gloo", Script(0.1))
    stopped(tmp_path / "ours", Script(0.1), "kill@rank=1,step=5")
    outcome = replaced(tmp_path / "ours", Script(0.1), variables=KEEPING)
    assert outcome.journal.steps[0] == 5
    torch.testing.assert_close(outcome.results, [wanted] * 2, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("saved_at", "faults"),
    [(3, []), (6, []), (6, ["kill@rank=0,step=3,point=vote", "kill@rank=1,step=4"])],
)
def test_the_later_of_two_checkpoints_wins(tmp_path, saved_at, faults):
    """Regroup's is of the job's step 2, which is the Trainer's step 5 of 8."""
    arguments = {"restore_callback_states_from_checkpoint": True, "metric_for_best_model": "loss"}
    script = Script(0.1, arguments, callbacks=(functools.partial(EarlyStoppingCallback, 9),))
    on_gloo(tmp_path / "first", script)
    script.resume = str(tmp_path / "first/out/checkpoint-3")
    stopped(tmp_path / "ours", script, "kill@rank=1,step=3")
    script.resume = str(tmp_path / f"first/out/checkpoint-{saved_at}")
    outcome = replaced(tmp_path / "ours", script, *faults, variables=KEEPING)
    has_loaded = saved_at > 5  # That takes one step of the job's.
    assert len(outcome.journal.steps) == has_loaded + 8 - max(saved_at, 5)
    assert ("and not from Regroup's" in outcome.log) == has_loaded
    wanted = on_gloo(tmp_path / "gloo", script)
    torch.testing.assert_close(outcome.results, [wanted] * 2, rtol=0, atol=0)


def test_a_finished_job_can_be_given_more_epochs(tmp_path):
    replaced(tmp_path / "ours", Script(0.1), variables=KEEPING)
    script = Script(0.1, {"num_train_epochs": 3}, resume=str(tmp_path / "ours/out/checkpoint-8"))
    outcome = replaced(tmp_path / "ours", script, "kill@rank=1,step=11", variables=KEEPING)
    wanted = on_gloo(tmp_path / "gloo", script)
    torch.testing.assert_close(outcome.results, [wanted] * 2, rtol=0, atol=0)


def test_a_job_that_resumes_takes_the_scripts_new_limit(tmp_path):
    constant = {"lr_scheduler_type": "constant"}
    stopped(tmp_path / "ours", Script(0.1, constant), "kill@rank=1,step=5")
    script = Script(0.1, constant | {"num_train_epochs": 3})
    outcome = replaced(tmp_path / "ours", script, variables=KEEPING)
    wanted = on_gloo(tmp_path / "gloo", script)
    torch.testing.assert_close(outcome.results, [wanted] * 2, rtol=0, atol=0)


def test_two_trainings_in_one_script(tmp_path):
    def script():
        return [Script(0.1)(), Script(0.1)()]

    compare(tmp_path, script, lambda *job, world: replaced(*job, "kill@rank=1,step=12"))


@pytest.mark.skipif(IS_UNDER_ASAN, reason="ASan takes the place of the allocator under test")
def test_a_pass_finds_the_memory_that_the_last_one_has_freed(tmp_path):
    def count_page_faults():
        before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
        activations = [torch.ones(1 << 18) for _ in range(200)]
        del activations
        return resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before

    def script():
        Script(arguments={"max_steps": 1})()
        return [count_page_faults() for _ in range(3)]

    for first, _, last in replaced(tmp_path, script).results:
        assert last < first / 10


def test_a_trainer_whose_hooks_have_moved_is_refused(tmp_path):
    def script():
        del Trainer._run_epoch
        Script()()

    assert "no Trainer._run_epoch" in refusal(tmp_path, protected(script, 2), 2)


def test_a_loop_that_is_not_protected_says_so(tmp_path):
    def script():
        dist.init_process_group("gloo")
        adam(make_net().parameters()).step()
        return dist.get_backend()

    outcome = finish(tmp_path, protected(script, 2), 2)
    assert outcome.results == ["regroup"] * 2 and outcome.log.count("NOT protected") == 1


def accelerate_script(is_stream):
    accelerator, net = Accelerator(cpu=True), make_net()
    data = TOKENS[:24, :3] / 32

    class Rows(IterableDataset):
        def __iter__(self):
            return iter(data)

    optimizer = adam(net.parameters())
    model, optimizer, loader, scheduler = accelerator.prepare(
        net,
        optimizer,
        DataLoader(Rows(), 3) if is_stream else DataLoader(data, 3, shuffle=True),
        torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9),
    )

    def train(batches):
        for x in batches:
            accelerator.backward((model(x) - x[:, :1]).square().mean())
        accelerator.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()

    if dist.get_backend() == "gloo":
        for _ in range(3):
            for x in loader:
                train([x])
    else:
        training = regroup.torch.Training()
        training.protect(accelerator)
        training.run(12, lambda step: train(step.batches(loader)))
    assert (accelerator.process_index, accelerator.num_processes) == (
        dist.get_rank(),
        dist.get_world_size(),
    )
    return weights(net)


@pytest.mark.parametrize("is_stream", [False, True])
@pytest.mark.parametrize("run", [replaced, shrunk])
def test_a_loop_of_the_scripts_own_on_accelerate(tmp_path, run, is_stream):
    script = functools.partial(accelerate_script, is_stream)
    wanted = on_gloo(tmp_path / "gloo", script)
    for result in run(tmp_path / "ours", script, "kill@rank=0,step=6").results:
        torch.testing.assert_close(result, wanted)


def with_fsdp2():
    """Accelerate allows FSDP only on a list of devices, so the CPU takes the place of one."""
    kinds = dict(accelerate.DistributedType.__members__)
    kinds["MULTI_NEURON"] = kinds["MULTI_CPU"]
    accelerate.state.DistributedType = types.SimpleNamespace(**kinds)
    result = Script(0.1, {"fsdp": True, "fsdp_config": {"version": 2}})()
    assert accelerate.state.AcceleratorState().is_fsdp2
    return dist.get_rank(), result


def test_fsdp2_gives_the_bits_of_gloo_and_logs_each_step_once(tmp_path):
    wanted = on_gloo(tmp_path / "gloo", with_fsdp2)
    faults = "kill@rank=1,step=3", "kill@rank=0,step=6,op=all_gather"
    outcome = replaced(tmp_path / "ours", with_fsdp2, *faults)
    torch.testing.assert_close(min(outcome.results), wanted, atol=0, rtol=0)
    assert records(tmp_path / "ours") == records(tmp_path / "gloo")
    assert files(tmp_path / "ours/out") == files(tmp_path / "gloo/out")


def test_accelerate_may_be_what_imports_pytorch():
    script = "import regroup.auto, accelerate; print(accelerate.Accelerator.backward.__code__)"
    assert b"regroup" in subprocess.check_output(
        [sys.executable, "-c", script], cwd=BUILD / "python"
    )
