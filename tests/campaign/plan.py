"""Which job a seed stands for."""

import bisect
import itertools
import math
import os
import random
import shutil
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
BUILD = Path(os.environ.get("BUILD_TREE", ROOT / "build"))
PYTHON = ROOT / ".deps/torch/bin/python"
MEGATRON = ROOT / ".deps/megatron-lm"
ETCD = shutil.which("etcd") or ROOT / ".deps/etcd/usr/bin/etcd"

SEEDS = range(3, 5000)
# These seeds are long jobs that look for leaks in one worker, which survives every fault.
# The job over UCX is longer, because UCX's memory takes a thousand recoveries to level off.
FLATNESS = {1: ("auto", 1320), 2: ("ucx", 4000)}

# The kinds that must be waited out, or that end a launch, are rare.
KINDS = "kill:40,crash:8,term:12,leave:6,throw:12,abort:24,bitflip:18,poison:12"
KINDS += ",freeze:2,hang,pause,preempt:3,orphan,wipe:3"
# By default a job restarts only three workers, and a new process costs more than ten recoveries.
FEW_DEATHS = "kill:24,crash:4,term:8,leave:3,throw:8,abort:50,bitflip:20,poison:20"
FEW_DEATHS += ",freeze:2,hang,pause,preempt,orphan,wipe"
ARITHMETIC = ",glitch:30,miscompute:6"
BRIEF_KINDS = "kill:20,crash:2,abort:6,leave:4,term:2,throw:2,poison:2,preempt,wipe"
BRIEF_POINTS = ["join", "start,load", "report,decided,start,section", "section,receive,finish"]
DISK_KINDS = "full:24,readonly:24,kill:4,term,throw,abort:2,bitflip:2,preempt,wipe"
HOST_KINDS = "drop:3,reject:3,flap,lose:3,orphan,preempt:2,wipe,full:2,readonly:2"

MESHES = [""] * 7 + ["tp", "pp", "cp", "ep"] * 2
MESHES += ["tp pp", "tp cp", "tp ep", "pp cp", "pp ep", "cp ep"]
FIXED_SIZE = "retry,recover"
STRATEGIES = ["", "", FIXED_SIZE, FIXED_SIZE, "retry,elastic-training", "dump", "retry", "recover"]

# A resize changes the rounding. A batch that is lost or repeated moves a weight by 1e-3 or so.
ROUNDING = 2e-5
# What a script would import on first use.
TORCH = ("torch._dynamo", "torch.distributed.fsdp", "torch.distributed.algorithms.ddp_comm_hooks")
TORCH += ("torch.utils.serialization", "torchdata.stateful_dataloader")
MEGATRON_MODEL = """--num-layers 2 --hidden-size 16 --num-attention-heads 2 --seq-length 8
    --max-position-embeddings 8 --tokenizer-type NullTokenizer --vocab-size 64
    --transformer-impl local --no-persist-layer-norm --no-gradient-accumulation-fusion
    --no-masked-softmax-fusion --no-rope-fusion --hidden-dropout 0 --attention-dropout 0
    --lr 0.003 --min-lr 0.001 --lr-decay-style cosine --adam-eps 1e-2 --micro-batch-size 2
    --log-interval 10 --eval-interval 20 --eval-iters 1 --num-workers 0 --no-one-logger
    --distributed-backend gloo"""

Settings = dict[str, object]


@dataclass
class Job:
    program: str
    ranks: int  # On each host.
    command: list[str]
    faults: list[str]  # The flags of `regroup chaos` that choose them.
    reference_ranks: int
    # Every flag of `regroup run` and every variable that the job is given, except its size.
    settings: Settings = field(default_factory=dict)
    seed: int = 0
    hosts: int = 1
    mesh: list[str] = field(default_factory=list)
    quirks: list[str] = field(default_factory=list)  # Arguments that change no result.
    imports: tuple[str, ...] = ()  # If any, `command` is a script for a fork server.
    is_stock: bool = False  # The reference runs without Regroup.
    reference_arguments: list[str] = field(default_factory=list)
    # How far the program's numbers may be from the reference's. None compares the file "result".
    tolerance: float | None = None


def words(*items: object) -> list[str]:
    return [str(item) for item in items]


def model_size(mesh: list[str]) -> int:
    size = {axis: 2 if axis in mesh else 1 for axis in ("tp", "pp", "cp", "ep")}
    return size["tp"] * size["pp"] * math.lcm(size["cp"], size["ep"])


def faults(kinds: str) -> list[str]:
    return words("--kinds", kinds, "--every", 1)


def draw_settings(rng: random.Random, strategies: str) -> Settings:
    settings: Settings = {"--max-restarts": 1000, "--replicas": rng.choice([1, 2, 2, 3, 3])}
    settings |= {"--heartbeat-timeout": "2s", "--op-timeout": "8s", "--spares": rng.randrange(2)}
    if strategies:
        settings["HIGH_AVAILABILITY"] = strategies
    if rng.randrange(2):
        settings |= {"--checkpoint-dir": "saved", "--checkpoint-every": rng.choice([0, 2, 3, 7])}
    if rng.randrange(5) == 0:
        settings["REGROUP_TRANSPORT"] = "ucx"
    return settings


def worker_job(ranks: int, mesh: list[str], steps: int, kinds: str, elements: int = 500) -> Job:
    command = words(BUILD / "tests/bin/chaos_worker", "--steps", steps, "--elements", elements)
    command += [word for axis in mesh for word in (f"--{axis}", "2")]
    job = Job("chaos_worker", ranks, command, faults(kinds), model_size(mesh), mesh=mesh)
    job.quirks = words("--step-ms", 4, "--short-step-ms", 30)
    return job


def draw_mesh(rng: random.Random, least: int, copies: int = 1) -> tuple[int, list[str]]:
    mesh = rng.choice(MESHES).split()
    model = model_size(mesh)
    sizes = [each for each in range(copies * model, 9, model) if each >= least]
    return min(rng.choice(sizes) for _ in range(3)), mesh  # Large jobs cost more.


def flatness_job(seed: int) -> Job:
    transport, count = FLATNESS[seed]
    job = worker_job(3, [], 5 * count, "kill:12,crash,abort:2,leave,bitflip:2,poison:2")
    job.faults += words("--survivor", "--faults", count, "--burst", 1)
    job.settings = {"--max-restarts": count, "--spares": 1, "REGROUP_TRANSPORT": transport}
    job.settings |= {"--checkpoint-dir": "saved", "--checkpoint-every": 50}
    return job


def plain(rng: random.Random) -> Job:
    """Some jobs are brief, so that faults meet their start and their end."""
    copies = rng.choice([1] + [2] * 7)
    return worker_job(*draw_mesh(rng, 3, copies), rng.choice([9] + [50] * 9), FEW_DEATHS)


def tuned(rng: random.Random) -> Job:
    # A large job's messages take the transports' paths for bulk data.
    elements = 400_000 if rng.randrange(40) == 0 else 500
    job = worker_job(*draw_mesh(rng, 2), rng.choice([9] + [60] * 7), KINDS, elements)
    job.settings = draw_settings(rng, rng.choice(STRATEGIES))
    if rng.randrange(6) == 0:
        # With no point inside an operation, operations run as they do in production.
        job.faults += ["--at", "random,compute,vote,update,commit,publish,report,decided,repaired"]
    return job


def language_model(rng: random.Random) -> Job:
    mesh = rng.choice(["", "", "", "tp", "pp", "ep"]).split()
    command = words(BUILD / "bin/regroup-train", "--data", ROOT / "LICENSE", "--steps", 40)
    command += words("--exact", "--microbatches", 4, "--save", "result")
    command += [word for axis in mesh for word in (f"--{axis}", "2")]
    kinds = FEW_DEATHS + ARITHMETIC * (not mesh)
    job = Job("regroup-train", 4, command, faults(kinds), model_size(mesh), mesh=mesh)
    if not mesh and rng.randrange(2):
        job.settings = {"--max-restarts": 1000, "--audit-every": 1}
    return job


def disk(rng: random.Random) -> Job:
    job = worker_job(*draw_mesh(rng, 2), 100, DISK_KINDS)
    job.settings = {"--checkpoint-dir": "saved", "--checkpoint-every": rng.choice([1, 1, 2])}
    job.settings["--max-restarts"] = rng.choice([3, 1000])
    return job


def hosts(rng: random.Random) -> Job:
    mesh, has_etcd = rng.choice(["", "", "tp"]).split(), rng.randrange(3) == 0
    job = worker_job(
        2 if mesh else rng.choice([1, 1, 2]), mesh, 120, HOST_KINDS + ",outage:6" * has_etcd
    )
    job.hosts, job.quirks = (
        rng.choice([2, 3, 3, 4]),
        words("--step-ms", 250, "--short-step-ms", 750),
    )
    job.faults += words("--etcd", ETCD) * has_etcd
    job.settings = {"--max-restarts": 1000, "--heartbeat-timeout": "2s"}
    job.settings |= {"--checkpoint-dir": "saved", "--checkpoint-every": 5}
    return job


def script_job(rng: random.Random, program: str, parallelism: str, ranks: int, steps: int) -> Job:
    settings = draw_settings(rng, rng.choice(["", FIXED_SIZE])) if rng.randrange(3) == 0 else {}
    runs = rng.choice([1, 2, 3])
    command = words(HERE / "programs/generated.py", rng.getrandbits(32), parallelism, ranks, runs)
    command += words(steps // runs, int("HIGH_AVAILABILITY" in settings))
    job = Job(program, ranks, command, faults(FEW_DEATHS), 1, settings, tolerance=ROUNDING)
    job.imports = (*TORCH, "regroup.torch", "generator.trial")
    job.reference_arguments = ["serial"]
    return job


def generated(rng: random.Random, steps: int = 48) -> Job:
    parallelism = rng.choice(["ddp", "ddp", "replica"])
    return script_job(rng, "Generated scripts", parallelism, rng.choice([2, 3, 3, 4]), steps)


def fsdp2(rng: random.Random, steps: int = 48) -> Job:
    return script_job(rng, "FSDP2", *rng.choice([("fsdp", 2), ("fsdp", 3), ("hsdp", 4)]), steps)


def framework_job(rng: random.Random, program: str, script: str, steps: int, *imports: str) -> Job:
    """With two ranks that are always replaced, even dropout must give Gloo's bits."""
    is_exact = rng.randrange(3) == 0
    ranks = 2 if is_exact else rng.choice([2, 3])
    command = words(HERE / "programs" / script, steps, 0.1 * is_exact, rng.choice([1, 1, 2]))
    job = Job(program, ranks, command, faults(FEW_DEATHS + ARITHMETIC), ranks, is_stock=True)
    job.imports, job.tolerance = ("regroup.auto", *TORCH, *imports), 0 if is_exact else ROUNDING
    job.settings = draw_settings(rng, FIXED_SIZE) if is_exact else {}
    return job


def trainer(rng: random.Random, steps: int = 60) -> Job:
    return framework_job(rng, "Trainer", "for_trainer.py", steps, "transformers.trainer")


def lightning(rng: random.Random, steps: int = 60) -> Job:
    return framework_job(rng, "Lightning", "for_lightning.py", steps, "lightning")


def megatron(rng: random.Random, steps: int = 50) -> Job:
    ranks, mesh = rng.choice([(2, []), (2, []), (3, []), (4, ["tp"]), (4, ["pp"])])
    command = words(HERE / "programs/for_megatron.py", *MEGATRON_MODEL.split())
    command += words("--train-iters", steps, "--global-batch-size", 2 * ranks // model_size(mesh))
    command += words("--tensor-model-parallel-size", 1 + ("tp" in mesh))
    command += words("--pipeline-model-parallel-size", 1 + ("pp" in mesh))
    job = Job("Megatron-LM", ranks, command, faults(FEW_DEATHS), ranks, mesh=mesh, is_stock=True)
    job.imports = ("regroup.auto", *TORCH, "megatron_imports", "regroup.torch.megatron")
    job.tolerance = ROUNDING
    job.settings = draw_settings(rng, FIXED_SIZE) if rng.randrange(3) == 0 else {}
    return job


def brief(rng: random.Random) -> Job:
    """Faults crowd into a PyTorch job's start-up, and into the changes from one call to the next."""
    family = rng.choice([generated, generated, fsdp2, trainer, lightning, lightning, megatron])
    job = family(rng, 9)
    job.faults = [*faults(BRIEF_KINDS), "--faults", str(rng.choice([3, 4, 6, 8]))]
    job.faults += ["--at", "collective,random," + rng.choice(BRIEF_POINTS)]
    if not job.settings and rng.randrange(2):
        job.settings = {"--max-restarts": 1000}
    return job


def exact(rng: random.Random) -> Job:
    """The launcher starts these workers itself, as it does a user's."""
    kind, ranks = rng.choice([("replica", 2), ("replica", 3), ("tp", 4)])
    command = words(PYTHON, HERE / "programs/exact.py", kind, 120)
    mesh, kinds = ["tp"] * (kind == "tp"), "kill:4,crash,term,leave,throw,abort:2,bitflip,poison"
    job = Job("ReplicaOptimizer, exact", ranks, command, faults(kinds), model_size(mesh), mesh=mesh)
    job.settings = {"--max-restarts": 1000}
    return job


def launched(rng: random.Random) -> Job:
    """So it does these, and forks their replacements from its own server."""
    job = rng.choice([generated, generated, fsdp2, trainer])(rng)
    job.faults += ["--auto"] * job.is_stock
    job.command.insert(0, str(PYTHON))
    job.imports, job.settings = (), job.settings | {"--max-restarts": 1000}
    return job


# Each family's share of the seeds.
FAMILIES: dict[Callable[[random.Random], Job], int] = {
    plain: 1420,
    tuned: 60,
    language_model: 20,
    disk: 165,
    hosts: 28,
    generated: 125,
    fsdp2: 35,
    trainer: 68,
    lightning: 58,
    megatron: 14,
    brief: 80,
    exact: 4,
    launched: 12,
}


def _family(seed: int) -> Callable[[random.Random], Job]:
    """Multiples of the golden ratio spread evenly, so any stretch of seeds is a fair mix."""
    ends = list(itertools.accumulate(FAMILIES.values()))
    return list(FAMILIES)[bisect.bisect(ends, seed * (math.sqrt(5) - 1) / 2 % 1 * ends[-1])]


def family(seed: int) -> str:
    return "flatness" if seed in FLATNESS else _family(seed).__name__


def draw(seed: int) -> Job:
    job = flatness_job(seed) if seed in FLATNESS else _family(seed)(random.Random(seed))
    job.seed = seed
    return job
