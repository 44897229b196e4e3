"""An unchanged script for Megatron-LM's pretrain(), against the same script on Gloo."""

import itertools
import os
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from jobs import BUILD, WORKERS, Outcome, launch

MEGATRON = os.environ.get("MEGATRON_LM")
pytestmark = pytest.mark.skipif(not MEGATRON, reason="scripts/test-stacks runs these")

VARIABLES = {
    "CUDA_DEVICE_MAX_CONNECTIONS": "1",
    "PYTHONWARNINGS": "ignore",
    "TORCHDYNAMO_DISABLE": "1",
    "TORCH_COMPILE_DISABLE": "1",
}
MODEL = """--num-layers 2 --hidden-size 32 --num-attention-heads 4 --seq-length 16
    --max-position-embeddings 16 --tokenizer-type NullTokenizer --vocab-size 64
    --transformer-impl local --no-persist-layer-norm --no-gradient-accumulation-fusion
    --no-masked-softmax-fusion --no-rope-fusion --micro-batch-size 2 --global-batch-size 12
    --train-iters 8 --lr 0.01 --min-lr 0.001 --lr-decay-style cosine --adam-eps 1e-4
    --log-interval 2 --eval-interval 4 --eval-iters 2 --num-workers 0 --no-one-logger"""
PLAIN = "--hidden-dropout 0 --attention-dropout 0"
SAVING = "--save saved --load saved --save-interval 3"
EXPERTS = "--num-experts 2 --expert-model-parallel-size 2 --swiglu --disable-bias-linear"
REPLACING = "--enable-high-availability --enable-hbmfault-repair --enable-worker-reboot"
NO_RESTARTS = ["--max-restarts", 0]


@dataclass
class Run:
    folder: Path
    outcome: Outcome

    @property
    def lines(self):
        """The numbers in each logged line, without its times."""
        pattern = r"(iteration +\d+/.*|loss at iteration.*)"
        found = (re.sub(r"elapsed time[^|]*", "", e) for e in re.findall(pattern, self.outcome.log))
        return [[float(e) for e in re.findall(r"\d[\d.]*(?:E[-+]\d+)?", line)] for line in found]

    @property
    def ranks(self):
        return [torch.load(each) for each in sorted(self.folder.glob("rank-*.pt"))]

    @property
    def weights(self):
        return {place: weights for place, weights, *_ in self.ranks}

    @property
    def files(self):
        """Of the checkpoints, without the data files, of which each rank writes its own."""
        paths = (each for each in (self.folder / "saved").rglob("*") if each.suffix != ".distcp")
        return sorted(each.relative_to(self.folder) for each in paths)


@pytest.fixture
def pretrain(tmp_path):
    folders = (tmp_path / str(number) for number in itertools.count())

    def run(ranks, arguments, *faults, stock=False, saved=None, variables=(), **settings):
        folder, backend = next(folders), "nccl" if torch.cuda.is_available() else "gloo"
        if saved:
            shutil.copytree(saved.folder / "saved", folder / "saved")
        program = [] if stock else ["-m", "regroup.auto"]
        program += [WORKERS / "pretrain.py", "--distributed-backend", backend]
        program += f"{MODEL} {arguments}".split()
        if stock:
            settings["flags"] = NO_RESTARTS
        settings |= {"variables": VARIABLES | dict(variables), "packages": [MEGATRON]}
        return Run(folder, launch(folder, ranks, *program, inject=faults, **settings))

    return run


def assert_alike(ours, stock, tolerance=2e-4):
    assert len(stock.lines) >= 5
    # The gradient's norm is printed with three decimals.
    assert ours.lines == [pytest.approx(e, rel=tolerance, abs=1.1e-3) for e in stock.lines]
    torch.testing.assert_close(ours.weights, stock.weights, atol=tolerance, rtol=0)


def test_replacements_end_on_the_fault_free_bits(pretrain):
    """The faults come in a step, in an evaluation, in a save, and in the last rank, which logs."""
    arguments = f"--bf16 --use-distributed-optimizer --tensorboard-dir board {SAVING} {REPLACING}"
    faults = ["abort@rank=0,step=2,point=vote", "kill@rank=1,step=3,op=reduce_scatter"]
    killed = pretrain(2, arguments, *faults, variables={"DIE_IN": "evaluation,save"})
    fault_free = pretrain(2, arguments)
    assert {each.name for each in killed.folder.glob("died-*")} == {"died-evaluation", "died-save"}
    assert {size for _, size in killed.outcome.journal.decisions} == {2}
    assert killed.lines == fault_free.lines and killed.files == fault_free.files
    torch.testing.assert_close(killed.weights, fault_free.weights, atol=0, rtol=0)
    assert_alike(fault_free, pretrain(2, arguments.replace(REPLACING, ""), stock=True), 2e-2)
    assert board(killed) == board(fault_free) and len(board(killed)) == 8


def board(run):
    sys.path.append(MEGATRON)
    from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

    files = run.folder.glob("board/events*")
    events = (event for each in files for event in LegacyEventFileLoader(str(each)).Load())
    values = ((event.step, each) for event in events for each in event.summary.value)
    return sorted((step, each.simple_value) for step, each in values if each.tag == "lm loss")


@pytest.mark.parametrize(
    ("ranks", "arguments"),
    [
        (3, "--use-distributed-optimizer --dataloader-type cyclic --num-workers 1"),
        (4, "--pipeline-model-parallel-size 2 --vocab-size 9000 --log-params-norm"),
    ],
)
def test_a_smaller_job_trains_as_megatron_does(pretrain, ranks, arguments):
    arguments = f"{PLAIN} {SAVING} --global-batch-size 18 {arguments}"
    arguments += " --global-batch-size 12" * (ranks == 4)
    counting = {"COUNT_STEPS": "1"} if ranks == 4 else {}
    fault = "kill@rank=0,step=2,op=reduce_scatter"
    ours = pretrain(ranks, arguments, fault, flags=NO_RESTARTS, variables=counting)
    stock = pretrain(ranks, arguments, stock=True, variables=counting)
    assert [size for *_, size in ours.ranks] == [2, 2]
    assert [state for _, _, state, _ in ours.ranks] == [stock.ranks[0][2]] * 2
    assert ours.files == stock.files
    assert_alike(ours, stock)


@pytest.mark.parametrize(
    "arguments",
    [
        "--use-distributed-optimizer --tensor-model-parallel-size 2",
        f"--use-distributed-optimizer {EXPERTS}",
        "--bf16",
    ],
)
def test_each_resumes_from_the_others_checkpoint_with_its_moments(pretrain, arguments):
    arguments = f"{PLAIN} {SAVING} {arguments}"
    first = pretrain(2, f"{arguments} --exit-interval 3", stock=True)
    second = pretrain(2, f"{arguments} --exit-interval 6", saved=first)
    third = pretrain(2, arguments, stock=True, saved=second)
    whole = pretrain(2, arguments, stock=True)
    assert second.outcome.journal.steps == [1, 2, 3]
    tolerance = 2e-2 if "bf16" in arguments else 2e-4
    torch.testing.assert_close(third.weights, whole.weights, atol=tolerance, rtol=0)
    # Lost moments would move most weights by about the learning rate.
    assert all((third.weights[at] - each).abs().mean() < 2e-4 for at, each in whole.weights.items())
    assert third.lines[-4:] == [pytest.approx(e, rel=tolerance, abs=2e-3) for e in whole.lines[-4:]]


def test_what_was_loaded_outlives_faults_before_the_first_commit(pretrain):
    """The first vote is the load's, which is then redone. Rank 0 dies in the first step, after
    `optimizer.step()`, and the job fills its state again from what the other rank has loaded."""
    arguments = f"{PLAIN} {SAVING} --use-distributed-optimizer"
    first = pretrain(2, f"{arguments} --exit-interval 3", stock=True)
    fault, variables = "abort@rank=1,step=1,point=vote", {"DIE_IN": "log"}
    ours = pretrain(2, f"{arguments} {REPLACING}", fault, saved=first, variables=variables)
    assert (ours.folder / "died-log").exists()
    assert_alike(ours, pretrain(2, arguments, stock=True, saved=first))


def test_workers_that_start_late_grow_a_job_that_began_from_a_checkpoint(pretrain):
    arguments = f"{PLAIN} {SAVING} --use-distributed-optimizer --train-iters 16"
    first = pretrain(3, f"{arguments} --exit-interval 3", stock=True)
    faults = ["kill@rank=0,step=2", "kill@rank=1,step=3"]
    ours = pretrain(3, arguments, *faults, saved=first, variables={"SLOW_BELOW": "3"})
    assert [size for _, size in ours.outcome.journal.decisions][:2] == [2, 1]
    assert [size for *_, size in ours.ranks] == [3] * 3
    assert_alike(ours, pretrain(3, arguments, stock=True, saved=first), 2e-3)


def test_a_job_that_may_only_save_resumes_with_no_step_lost(pretrain):
    arguments, saving = f"{PLAIN} --enable-high-availability", ["--checkpoint-dir", "../kept"]
    stopped = pretrain(2, arguments, "kill@rank=1,step=6", flags=saving, status=75)
    resumed = pretrain(3, arguments, flags=saving)
    assert (stopped.outcome.journal.steps, resumed.outcome.journal.steps) == (
        [1, 2, 3, 4, 5],
        [6, 7, 8],
    )
    whole = pretrain(1, PLAIN, stock=True)
    torch.testing.assert_close(resumed.weights, whole.weights, atol=2e-4, rtol=0)


@pytest.mark.parametrize("arguments", ["--use-distributed-optimizer --bf16", "--no-load-optim"])
def test_the_later_of_two_checkpoints_wins(pretrain, arguments):
    """Regroup's is of the job's step 1, which is Megatron's iteration 4."""
    arguments, keeping = f"{SAVING} {arguments}", ["--checkpoint-dir", "../kept"]
    early = pretrain(2, f"{arguments} --exit-interval 3", stock=True)
    stopping = f"{arguments} --enable-high-availability"
    pretrain(2, stopping, "kill@rank=1,step=2", saved=early, flags=keeping, status=75)
    late = pretrain(2, f"{arguments} --exit-interval 6", saved=early, stock=True)
    ours = pretrain(2, arguments, "abort@rank=0,step=2,point=vote", saved=late, flags=keeping)
    assert ours.outcome.journal.steps == [2, 3, 4]  # The first of them loads.
    alone = pretrain(2, arguments, saved=late)
    assert ours.lines == alone.lines
    torch.testing.assert_close(ours.weights, alone.weights, atol=0, rtol=0)


def test_a_frozen_checkpoint_resumes():
    compat = WORKERS.parents[1] / "compat"
    command = [compat / "check", BUILD / "bin" / "regroup", "resume", "megatron", "3"]
    command += [sys.executable, compat / "v1" / "megatron_trainer.py"]
    path = os.pathsep.join(map(str, [BUILD / "python", MEGATRON, WORKERS]))
    variables = {"PYTHONPATH": path, "OMP_NUM_THREADS": "1"}
    subprocess.run(command, env=os.environ | variables, timeout=240, check=True)


def test_a_job_goes_on_after_its_exit_interval(pretrain):
    arguments, keeping = f"{SAVING} --exit-interval 5", ["--checkpoint-dir", "../kept"]
    first = pretrain(1, arguments, flags=keeping)
    second = pretrain(1, arguments, saved=first, flags=keeping)
    assert [line[0] for line in second.lines if line[1] == 8] == [6, 8]


@pytest.mark.parametrize(
    "arguments",
    [
        EXPERTS,
        "--pipeline-model-parallel-size 2 --num-layers 4 --num-layers-per-virtual-pipeline-stage 1",
    ],
)
def test_a_job_that_cannot_resize_takes_a_replacement_instead(pretrain, arguments):
    arguments = f"{PLAIN} {SAVING} --use-distributed-optimizer {arguments}"
    elastic = f"{arguments} --enable-high-availability --enable-elastic-training"
    ours = pretrain(4, f"{elastic} --global-batch-size 16", "kill@rank=3,step=3")
    assert [size for _, size in ours.outcome.journal.decisions] == [4]
    assert_alike(ours, pretrain(4, f"{arguments} --global-batch-size 16", stock=True))


def test_context_parallelism_trains_as_megatron_does_through_a_shrink(pretrain):
    arguments = f"{PLAIN} {SAVING} --use-distributed-optimizer --context-parallel-size 2"
    ours = pretrain(4, arguments, "kill@rank=1,step=3", flags=NO_RESTARTS)
    assert [size for *_, size in ours.ranks] == [2, 2]
    assert_alike(ours, pretrain(4, arguments, stock=True))


def test_only_the_tied_embedding_may_be_too_large_to_replay(pretrain):
    arguments = "--pipeline-model-parallel-size 2 --vocab-size 9000"
    run = pretrain(2, arguments, variables={"SHARE_TABLE": "1"}, flags=NO_RESTARTS, status=1)
    assert "too much to replay" in run.outcome.log


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ("--enable-worker-reboot", "needs --enable-high-availability"),
        ("--log-straggler --iterations-to-skip 3", "with iterations_to_skip, log_straggler"),
        ("--check-for-large-grads", "does not support check_for_large_grads"),
    ],
)
def test_what_cannot_work_is_refused_by_name(pretrain, arguments, complaint):
    assert complaint in pretrain(1, arguments, flags=NO_RESTARTS, status=1).outcome.log
