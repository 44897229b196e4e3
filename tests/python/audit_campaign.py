"""The long checks of wrong arithmetic. `scripts/audit-campaign` runs them.

Each injected fault gets a job of its own. A lasting one must name its rank, and the job must go back
to its last clean audit and end on the bits of a job with no fault. So must a job whose passing fault
an alarm or an audit can see. Healthy steps are all audited, and must lead to no verdict.
"""

import argparse
import collections
import functools
import random
import statistics
import sys
import tempfile
import time
from pathlib import Path

import forked_jobs
from audited import Trainer, states, verdicts

STEPS = 16
HEALTHY_STEPS_IN_A_JOB = 2000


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
    world, every = draw.choice([3, 3, 4]), draw.choice([1, 2, 4])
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
    found = verdicts(outcome)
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


def stay_healthy(steps, deadline):
    done = failures = 0
    while done < steps and time.monotonic() < deadline:
        count = min(HEALTHY_STEPS_IN_A_JOB, steps - done)
        outcome = run(Trainer(count, first_sample=3 * done), 3, REGROUP_AUDIT_EVERY=1)
        if outcome.status != 0 or verdicts(outcome) or "not audited" in outcome.log:
            failures += 1
            print(outcome.log)
        done += count
    print(f"{done} healthy audited steps, {failures} jobs failed")
    return failures


def main():
    parser = argparse.ArgumentParser(prog="scripts/audit-campaign", description=__doc__)
    parser.add_argument("--faults", type=int, default=500)
    parser.add_argument("--first-seed", type=int, default=1)
    parser.add_argument("--healthy-steps", type=int, default=100_000)
    parser.add_argument("--seconds", type=float, default=1e9, help="the limit for each half")
    given = parser.parse_args()
    failures = inject(given.first_seed, given.faults, time.monotonic() + given.seconds)
    failures += stay_healthy(given.healthy_steps, time.monotonic() + given.seconds)
    sys.exit(1 if failures else 0)


if __name__ == "__main__":
    main()
