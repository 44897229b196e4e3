"""The long checks of wrong arithmetic. `scripts/audit-campaign` runs them.

Each injected fault gets a job of its own. A lasting one must name its rank, and the job must go back
to its last clean audit and end on the bits of a job with no fault. So must a job whose passing fault
an alarm or an audit can see. Healthy steps are all audited, and must lead to no verdict.
With --cost, it measures the processor time of the default alarms and audits instead.
"""

import argparse
import collections
import functools
import gc
import random
import statistics
import sys
import tempfile
import time
from pathlib import Path

import forked_jobs
import torch
from audited import Trainer, states, verdicts
from loops import start
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

from regroup.torch.training.checks._checks import Checks

STEPS = 8
HEALTHY_STEPS_IN_A_JOB = 1000
DEFAULT_INTERVAL = 1000


def run(program, world, faults=(), spares=0, **variables):
    launch = forked_jobs.Launch(world, list(faults), forked_jobs.FIXED_SIZE, spares, 0, variables)
    with tempfile.TemporaryDirectory() as folder:
        return forked_jobs.run(Path(folder), program, launch)


@functools.cache
def right_states(world):
    return states(run(Trainer(STEPS), world, REGROUP_AUDIT_EVERY=0))


def try_fault(seed):
    """Returns the fault's kind, the audit interval, and the steps until it was found, or None."""
    draw = random.Random(seed)
    kind, error = (
        draw.choice(["miscompute"] * 3 + ["glitch"]),
        draw.choice(["small", "bits", "nan"]),
    )
    world, every = draw.choice([2, 3, 3, 4]), draw.choice([1, 2, 4])
    if world == 2:
        kind = "miscompute"  # The spare is then the third opinion.
    rank, step = draw.randrange(world), draw.randint(every + 1, STEPS)
    if kind == "glitch" and error != "nan":
        step += -step % every  # Nothing can see one in a step that is not audited.
    fault = f"{kind}@rank={rank},step={step},error={error}"
    outcome = run(
        Trainer(STEPS),
        world,
        [fault],
        spares=1,
        REGROUP_AUDIT_EVERY=every,
        REGROUP_AUDIT_ROLL_BACK="on",
        REGROUP_CHECKPOINT_DIR="saved",
        REGROUP_CHECKPOINT_EVERY=every,
        REGROUP_CHECKPOINT_KEEP=STEPS,
    )
    found = [each for each in verdicts(outcome) if world > 2 or each[0] != "no culprit"]
    wanted = [("passing fault" if kind == "glitch" else "bad device", rank)]
    is_right = (
        outcome.status == 0 and not outcome.unfired and states(outcome) == right_states(world)
    )
    if is_right and [(name, culprit) for name, _, culprit in found] == wanted:
        return f"{kind}, {error}", every, found[0][1] - step
    print(f"seed {seed} FAILED: {fault} on {world} ranks, audited every {every}: {found}")
    print(outcome.log)
    return None


def inject(first, count, deadline):
    delays, failures = collections.defaultdict(list), 0
    for seed in range(first, first + count):
        if time.monotonic() > deadline:
            break
        if (result := try_fault(seed)) is None:
            failures += 1
        else:
            delays[result[:2]].append(result[2])
    print(
        "| Fault | Audited every | Jobs | Steps until found: mean | most |\n|---|---|---|---|---|"
    )
    for (kind, every), each in sorted(delays.items()):
        print(f"| {kind} | {every} | {len(each)} | {statistics.mean(each):.1f} | {max(each)} |")
    print(f"{sum(map(len, delays.values())) + failures} faults, {failures} failed")
    return failures


def small_trainer(steps, seed):
    """It takes less than half of Trainer's time for a step."""
    training = start()
    torch.manual_seed(seed + training.job.rank)
    net = nn.Sequential(nn.Dropout(0.2), nn.BatchNorm1d(3))
    model, optimizer = DDP(net), torch.optim.SGD(net.parameters(), lr=0.01)
    training.protect(model, optimizer)

    def train(step):
        x = torch.randn(4, 3)
        step.backward(nn.functional.mse_loss(model(x), x))
        optimizer.step()
        optimizer.zero_grad()

    training.run(steps, train)


def stay_healthy(steps, deadline):
    """Every tenth job has three ranks. With two, any mismatch still gives a verdict or a stop."""
    done, failures = collections.Counter(), 0
    for number, first in enumerate(range(0, steps, HEALTHY_STEPS_IN_A_JOB)):
        if time.monotonic() > deadline:
            break
        count, world = min(HEALTHY_STEPS_IN_A_JOB, steps - first), 2 if number % 10 else 3
        program = functools.partial(small_trainer, count, first)
        if world == 3:
            program = Trainer(count, first_sample=3 * first)
        outcome = run(program, world, REGROUP_AUDIT_EVERY=1)
        if outcome.status != 0 or verdicts(outcome) or "not audited" in outcome.log:
            failures += 1
            print(outcome.log)
        done[world] += count
    print(f"{done.total()} healthy audited steps, {done[3]} of them on three ranks")
    print(f"{failures} healthy jobs failed")
    return failures


def time_steps(rows, steps):
    """The training thread's median seconds in a step, and those of them that alarms take."""
    in_alarms, times = [0.0], []

    def timed(function):
        def wrapper(*arguments):
            began = time.thread_time()
            result = function(*arguments)
            in_alarms[0] += time.thread_time() - began
            return result

        return wrapper

    for name in ("begin_run", "on_loss", "on_gradient", "_check_gradients"):
        setattr(Checks, name, timed(getattr(Checks, name)))
    training, x = start(), torch.randn(rows, 512)
    model = DDP(nn.Sequential(*(nn.Sequential(nn.Linear(512, 512), nn.GELU()) for _ in range(8))))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
    training.protect(model, optimizer)

    def train(step):
        times.append([time.thread_time(), *in_alarms])
        step.backward(nn.functional.mse_loss(model(x), x))
        optimizer.step()
        optimizer.zero_grad()

    training.run(steps, train)
    return torch.tensor(times[2:], dtype=torch.float64).diff(dim=0).median(0).values.tolist()


def measure_cost():
    print("| Rows in a pass | A step | Its alarms | An audit | At the default interval |")
    print("|---|---|---|---|---|")
    for rows, steps in ((64, 60), (512, 30), (4096, 12)):
        program = functools.partial(time_steps, rows, steps)
        (step, alarms), (audited, _) = (
            run(program, 2, REGROUP_AUDIT_EVERY=every).results[0] for every in (0, 1)
        )
        audit = audited / step - 1
        print(
            f"| {rows} | {step * 1e3:.0f} ms | {alarms / step:.2%} | {audit:.2f} steps "
            f"| {audit / DEFAULT_INTERVAL:.2%} |"
        )


def main():
    parser = argparse.ArgumentParser(prog="scripts/audit-campaign", description=__doc__)
    parser.add_argument("--faults", type=int, default=500)
    parser.add_argument("--first-seed", type=int, default=1)
    parser.add_argument("--healthy-steps", type=int, default=100_000)
    parser.add_argument("--seconds", type=float, default=1e9, help="the limit for each half")
    parser.add_argument("--cost", action="store_true")
    given = parser.parse_args()
    gc.freeze()  # Otherwise each worker's collector would touch, and so copy, all of PyTorch.
    if given.cost:
        return measure_cost()
    failures = inject(given.first_seed, given.faults, time.monotonic() + given.seconds)
    failures += stay_healthy(given.healthy_steps, time.monotonic() + given.seconds)
    sys.exit(1 if failures else 0)


if __name__ == "__main__":
    main()
