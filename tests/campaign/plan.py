"""Which job a seed stands for."""

import math
import os
import random
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ.get("BUILD_TREE", ROOT / "build"))

SEEDS = range(1, 531)
# From this seed on, jobs have only a few steps, so that faults meet their start and their end.
FIRST_BRIEF = 251
# From this seed on, jobs are long again, and get the faults that end a job or seem to.
FIRST_ENDING = 451
# From this seed on, jobs run on several hosts, whose network fails. That needs root.
FIRST_ON_HOSTS = 511
# The first seeds are long jobs that look for leaks in one worker, which survives every fault.
# The job over UCX is longer, because UCX's memory takes a thousand recoveries to level off.
FLATNESS = {1: ("auto", 1320), 2: ("ucx", 4000)}

# A freeze or a hang must be waited out, and a new PyTorch process takes seconds.
KINDS = "kill:20,crash:4,freeze:2,hang:1,abort:6,leave:4,bitflip:6,poison:4"
TORCH_KINDS = "kill:4,crash,freeze,hang,abort:5,leave,bitflip:4,poison:3"
ENDING_KINDS = "throw:4,pause:2,preempt:3,orphan:3"

TORCH_NAMES = {
    "ddp": "DDP",
    "fsdp": "FSDP2",
    "replica": "ReplicaOptimizer",
    "tp": "ReplicaOptimizer",
}
# The kind of trainer.py, its ranks and its faults.
TORCH_JOBS = [("ddp", 2, 22), ("replica", 2, 22), ("ddp", 3, 60), ("replica", 3, 60)]
TORCH_JOBS += [("fsdp", 4, 50), ("tp", 4, 50), ("tp", 6, 50), ("replica", 5, 50)]
TORCH_JOBS += [("ddp", 4, 50), ("fsdp", 6, 50), ("tp", 8, 30)]

MESHES = [""] * 7 + ["tp", "pp", "cp", "ep"] * 2
MESHES += ["tp pp", "tp cp", "tp ep", "pp cp", "pp ep", "cp ep"]
EVERY_STRATEGY = "dump,retry,recover,elastic-training"
LASTING = [EVERY_STRATEGY] * 4 + ["retry,recover"] * 2 + ["retry,elastic-training"] * 2
STOPPING = ["dump", "retry", "recover"]


@dataclass
class Job:
    seed: int
    program: str
    ranks: int
    mesh: list[str]
    transport: str
    strategies: str
    command: list[str]
    flags: list[str]
    # The run with no fault has this many ranks, and none of the options that change no result.
    reference_ranks: int
    quirks: list[str]

    @property
    def environment(self) -> dict[str, str]:
        return {"HIGH_AVAILABILITY": self.strategies, "REGROUP_TRANSPORT": self.transport}


def words(*items: object) -> list[str]:
    return [str(item) for item in items]


def model_size(mesh: list[str]) -> int:
    size = {axis: 2 if axis in mesh else 1 for axis in ("tp", "pp", "cp", "ep")}
    return size["tp"] * size["pp"] * math.lcm(size["cp"], size["ep"])


def flatness_job(seed: int) -> Job:
    transport, faults = FLATNESS[seed]
    command = words(BUILD / "tests/bin/chaos_worker", "--steps", 6 * faults, "--elements", 4000)
    flags = words("--survivor", "--faults", faults, "--every", 1, "--burst", 1)
    flags += words("--kinds", "kill:12,crash,abort:2,leave,bitflip:2,poison:2", "--spares", 1)
    flags += words("--checkpoint-dir", "saved", "--checkpoint-every", 50)
    quirks = words("--step-ms", 1, "--short-step-ms", 20)
    return Job(seed, "chaos_worker", 3, [], transport, EVERY_STRATEGY, command, flags, 1, quirks)


def torch_job(seed: int, number: int) -> Job:
    """DDP and FSDP2 keep their bits only at one size, and an exact ReplicaOptimizer at any."""
    kind, ranks, faults = TORCH_JOBS[number]
    is_exact = kind in ("replica", "tp")
    model = 2 if kind in ("fsdp", "tp") else 1
    trainer = Path(__file__).parent / "trainer.py"
    command = words(ROOT / ".deps/torch/bin/python", trainer, kind, 6 * faults)
    flags = words("--faults", faults, "--every", 2, "--kinds", TORCH_KINDS, "--replicas", 3)
    flags += words("--heartbeat-timeout", "2s", "--op-timeout", "10s")
    if number % 4 == 1:
        flags += words("--checkpoint-dir", "saved", "--checkpoint-every", 4)
    return Job(
        seed,
        f"PyTorch, {TORCH_NAMES[kind]}",
        ranks,
        ["tp"] if model == 2 else [],
        "ucx" if number % 3 == 0 else "auto",
        EVERY_STRATEGY if is_exact else "retry,recover",
        command,
        flags,
        model if is_exact else ranks,
        [],
    )


def ending_job(seed: int) -> Job:
    """A job with no periodic checkpoints, so that any step which a stop does not save is lost."""
    rng = random.Random(seed)
    is_torch = seed % 15 == 0
    mesh = [] if is_torch else rng.choice(MESHES).split()
    model = model_size(mesh)
    ranks = 2 if is_torch else min(rng.randrange(model, 9, model) for _ in range(2))
    flags = words("--faults", 8 if is_torch else 20, "--every", 2, "--kinds", ENDING_KINDS)
    flags += words("--replicas", rng.choice([1, 2]), "--spares", rng.randrange(2))
    flags += words("--heartbeat-timeout", "2s" if is_torch else "1s", "--checkpoint-dir", "saved")
    if is_torch:
        trainer = Path(__file__).parent / "trainer.py"
        command, quirks = words(ROOT / ".deps/torch/bin/python", trainer, "replica", 150), []
    else:
        command = words(BUILD / "tests/bin/chaos_worker", "--steps", 200, "--elements", 8000)
        command += [word for axis in mesh for word in (f"--{axis}", "2")]
        quirks = words("--short-step-ms", 20, "--step-ms", 5)
    program = "PyTorch, ReplicaOptimizer" if is_torch else "chaos_worker"
    transport = "ucx" if rng.randrange(4) == 0 else "auto"
    return Job(seed, program, ranks, mesh, transport, EVERY_STRATEGY, command, flags, model, quirks)


def job_on_hosts(seed: int) -> Job:
    rng = random.Random(seed)
    hosts, mesh = rng.choice([2, 3, 3, 4]), rng.choice(["", "", "tp"]).split()
    workers = 2 if mesh else rng.choice([1, 2, 2])
    command = words(BUILD / "tests/bin/chaos_worker", "--steps", 1200)
    command += words("--elements", rng.choice([8000, 40_000]), "--tp", model_size(mesh))
    flags = words("--hosts", hosts, "--faults", 18, "--every", 2, "--heartbeat-timeout", "1s")
    quirks = words("--short-step-ms", 40, "--step-ms", 5)
    program = f"chaos_worker on {hosts} hosts"
    model = model_size(mesh)
    return Job(seed, program, workers, mesh, "ucx", EVERY_STRATEGY, command, flags, model, quirks)


def draw(seed: int) -> Job:
    if seed in FLATNESS:
        return flatness_job(seed)
    if seed >= FIRST_ON_HOSTS:
        return job_on_hosts(seed)
    if seed >= FIRST_ENDING:
        return ending_job(seed)
    if seed % 20 == 3 and seed // 20 < len(TORCH_JOBS):
        return torch_job(seed, seed // 20)

    rng = random.Random(seed)
    mesh = rng.choice(MESHES).split()
    model = model_size(mesh)
    # The lesser of two draws, because large jobs cost more.
    ranks = min(rng.randrange(max(model, 2), 9, model) for _ in range(2))
    strategies = rng.choice(LASTING + STOPPING[seed % 3 : seed % 3 + 1])
    replicas = rng.choice([1, 2, 2, 3, 3, 3])
    stops = strategies in STOPPING
    if stops:
        # An emergency checkpoint needs a copy of everything.
        ranks, replicas = max(ranks, 2 * model), max(replicas, 2)
    is_brief = seed >= FIRST_BRIEF
    is_real = seed % 10 == 5 and not is_brief
    # A large job's messages take the transports' paths for bulk data.
    is_large = seed % 20 == 8 and not is_brief
    if is_brief:
        steps, faults = 9, rng.choice([1, 2, 3, 9])
    elif stops or is_large:
        steps, faults = (40, 10) if stops else (60, 20)
    else:
        steps, faults = (100, 25) if is_real else (150, 45)

    flags = words("--faults", faults, "--every", 1 if is_brief else 2, "--kinds", KINDS)
    flags += words("--replicas", replicas)
    flags += words("--heartbeat-timeout", "1s", "--op-timeout", "2s", "--spares", rng.randrange(2))
    if stops or replicas == 1 or ranks == model or rng.randrange(3) == 0:
        flags += words("--checkpoint-dir", "saved", "--checkpoint-every", rng.choice([2, 3, 7]))
    if rng.randrange(6) == 0:
        # With no point inside an operation, operations run as they do in production.
        flags += words("--at", "random,compute,vote,update,commit,publish,report,decided,repaired")

    if is_real:
        command = words(BUILD / "bin/regroup-train", "--data", ROOT / "LICENSE", "--steps", steps)
        command += words("--exact", "--microbatches", 4, "--save", "result")
    else:
        command = words(BUILD / "tests/bin/chaos_worker", "--steps", steps)
        command += words("--elements", 400_000 if is_large else 8000)
    for axis in mesh:
        command += words(f"--{axis}", 2)
    return Job(
        seed,
        "regroup-train" if is_real else "chaos_worker",
        ranks,
        mesh,
        "ucx" if rng.randrange(2 if is_large or is_real else 4) == 0 else "auto",
        strategies,
        command,
        flags,
        model,
        [] if is_real else words("--short-step-ms", 20, "--step-ms", int(is_brief)),
    )
