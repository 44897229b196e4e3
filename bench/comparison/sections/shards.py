"""Checkpoints in memory, under FSDP2 on a flat mesh: their cost, and a recovery beside torchrun's."""

import re
from collections.abc import Callable
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from statistics import median

from ..figures import spread
from ..lab import Lab, Line, Run, Samples
from ..places import PYTHON, ROOT
from ..report import Report, Section, at_least, at_most, table

RANKS = 2
LAYER_BYTES = 12 * 2049 * 2048  # Weights and two moments.
STEPS_OF_A_SNAPSHOT = 3  # It pauses one step, is written under the next, and freed after that.
NEIGHBOURS = 5  # The steps on each side of those, with which they are compared.
WORKER = ROOT / "bench/workers/sharded_step.py"


def kib_in(path: str, key: str) -> int:
    found = re.search(rf"^{key}:\s+(\d+)", Path(path).read_text(), re.MULTILINE)
    return int(found[1]) if found else 0


def peak_memory(run: Run, shared_before: int, is_done: Callable[[], bool]) -> int:
    """The most bytes, private and shared, that the job holds until `is_done`."""
    peak = 0

    def sample() -> bool | None:
        nonlocal peak
        with suppress(OSError):
            private = sum(kib_in(f"/proc/{pid}/status", "RssAnon") for pid in pids)
            peak = max(peak, private + kib_in("/proc/meminfo", "Shmem") - shared_before)
        return is_done() or None

    run.await_lines("begin", RANKS, "the first step")
    pids = run.pids()
    run.until("the last step", sample)
    return peak << 10


def snapshots(run: Run) -> list[int]:
    steps = re.findall(r"step (\d+) \(run[^)]*\) is complete in memory", run.output())
    return sorted(set(map(int, steps)))


def begins(run: Run) -> dict[int, float]:
    return {line["begin"]: line["time"] for line in run.lines("begin") if line["rank"] == 0}


def measure_cost(lab: Lab, layers: int, count: int) -> None:
    command, shared = [PYTHON, WORKER, "regroup", layers], kib_in("/proc/meminfo", "Shmem")
    with lab.run(120) as run:
        run.launch(["-n", RANKS, "--checkpoint-memory", 0], command)
        without = peak_memory(run, shared, lambda: len(begins(run)) > 5)
    with lab.run(1800) as run:
        run.launch(["-n", RANKS], command, REGROUP_LOG_LEVEL="debug")
        # Those of steps 0 and 1 do not wait for their turn.
        peak = peak_memory(run, shared, lambda: len(snapshots(run)) > 2)
        run.until("more checkpoints", lambda: len(snapshots(run)) >= 2 + count or None)
        taken = snapshots(run)[1 : 2 + count]
        last = taken[-1] + STEPS_OF_A_SNAPSHOT + NEIGHBOURS
        run.until("more steps", lambda: last in begins(run) or None)
        times = begins(run)
    for previous, start in pairwise(taken):
        end = start + STEPS_OF_A_SNAPSHOT
        # The machine's speed drifts by more within an interval than a snapshot costs.
        around = [*range(max(start - NEIGHBOURS, previous), start), *range(end, end + NEIGHBOURS)]
        step = median(times[each + 1] - times[each] for each in around)
        lab.record("step", step)
        lab.record("snapshot", times[end] - times[start] - STEPS_OF_A_SNAPSHOT * step)
        lab.record("interval", times[start] - times[previous])
    lab.record("memory", (peak - without) / (layers * LAYER_BYTES))


def time_recovery(run: Run) -> float:
    """From a kill at the start of step 4 until the dead rank's successor begins a step."""

    def of_rank_1(condition: Callable[[Line], bool]) -> Line | None:
        return next((e for e in run.lines("begin") if e["rank"] == 1 and condition(e)), None)

    victim = run.until("step 4", lambda: of_rank_1(lambda line: line["begin"] == 4))["pid"]
    struck = run.strike(victim)
    heir = run.until("the recovery", lambda: of_rank_1(lambda line: line["pid"] != victim))
    return float(heir["time"] - struck)


def measure(lab: Lab) -> None:
    layers = lab.choose(24, 1)
    # It waits out intervals, which grow with the state.
    measure_cost(lab, lab.choose(12, 1), lab.choose(3, 1))
    torchrun = [PYTHON, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", RANKS]
    for _ in range(lab.choose(3, 1)):
        with lab.run(180) as run:
            flags = ["-n", RANKS, "--spares", 1, "--max-restarts", 0]
            run.launch(flags, [PYTHON, WORKER, "regroup", layers])
            lab.record("regroup", time_recovery(run))
        with lab.peer("torchrun"), lab.run(180) as run:
            flags = ["--max-restarts", 1, "--monitor-interval", 0.01]
            run.start(*torchrun, *flags, WORKER, "gloo", layers)
            lab.record("torchrun", time_recovery(run))


def report(samples: Samples) -> Report:
    cost = 100 * sum(samples["snapshot"]) / sum(samples["interval"])
    peer = samples.get("torchrun")
    rows: list[list[object]] = [
        ["A step, s", spread(samples["step"])],
        [
            "What one checkpoint in memory adds to the steps around it, s",
            spread(samples["snapshot"]),
        ],
        ["The interval that the job has chosen, s", spread(samples["interval"])],
        ["Extra host memory at the peak, in shards", spread(samples["memory"])],
        ["From a kill until a step begins, with a spare, s", spread(samples["regroup"])],
        ["The same under torchrun with `torch.distributed.checkpoint`, s", peer and spread(peer)],
    ]
    ratio = median(peer) / median(samples["regroup"]) if peer else None
    targets = [
        at_most("Checkpoints in memory, of the time", cost, 1, "%"),
        at_most("Their memory, of a rank's shard", samples["memory"][0], 4, "×"),
        at_least("Recovery of flat FSDP2, against torchrun", ratio, 10, "×"),
    ]
    return Report([table(["Measure", "Result"], rows)], targets)


SECTION = Section("shards", "Checkpoints in memory under FSDP2", measure, report, ("PyTorch",))
