"""What happens to a generated script's job: its launches, and the faults in each."""

from dataclasses import dataclass

from forked_jobs import FIXED_SIZE, Launch

_POINTS = ["compute", "vote", "voted", "update", "commit", "publish"]


@dataclass
class Shape:
    """What the script and its plan both depend on."""

    parallelism: str  # ddp, replica, hsdp or fsdp.
    world: int
    last_steps: list[int]
    keeps_size: bool

    @property
    def unit(self):
        """The ranks that hold one copy of the model."""
        return {"hsdp": 2, "fsdp": self.world}.get(self.parallelism, 1)


def draw_shape(random):
    parallelism = random.choices(["ddp", "replica", "hsdp", "fsdp"], [12, 5, 2, 1])[0]
    world = 4 if parallelism == "hsdp" else random.choice([2, 2, 3, 3, 4])
    length = random.randint(3, 5)
    runs = random.choice([1, 2, 3, 3])
    last_steps = [length * run for run in range(1, runs + 1)] if runs > 1 else [2 * length]
    return Shape(parallelism, world, last_steps, parallelism == "fsdp" or random.random() < 0.35)


def draw_launches(random, shape, script):
    """Every launch but the last ends early, with a checkpoint."""
    last_step = shape.last_steps[-1]
    every = random.choice([0, 0, 1, 2, 3])
    saving = {"REGROUP_CHECKPOINT_DIR": "saved", "REGROUP_CHECKPOINT_EVERY": every}
    ending = random.choice([None, None, None, "stop", "fewer runs"])
    if ending is None:
        return [_launch(random, shape, script, shape.world, 1, last_step, saving if every else {})]

    if ending == "fewer runs" and len(shape.last_steps) > 1:
        runs = random.randrange(1, len(shape.last_steps))
        reached = shape.last_steps[runs - 1]
        variables = saving | {"RUNS": runs, "REGROUP_CHECKPOINT_EVERY": every or 2}
        first = _launch(random, shape, script, shape.world, 1, reached - 1, variables)
    else:
        reached = random.randint(2, last_step - 1)
        kind = "leave" if shape.parallelism == "fsdp" else random.choice(["kill", "kill", "leave"])
        point = "compute" if kind == "leave" else random.choice(_POINTS)
        fault = f"{kind}@rank={random.randrange(shape.world)},step={reached},point={point}"
        first = Launch(shape.world, [fault], "dump", variables=saving)
    world = shape.world if shape.keeps_size else shape.unit * random.randint(1, 4 // shape.unit)
    return [first, _launch(random, shape, script, world, reached + 2, last_step, saving)]


def _launch(random, shape, script, world, first_step, last_step, variables):
    """A launch with faults in those steps. Each fault leaves a copy of all state, so it must
    finish."""
    launch = Launch(world, variables=dict(variables))
    keeps_size = shape.keeps_size or (random.random() < 0.1 and world <= script.microbatches)
    replaces = keeps_size or random.random() < 0.5
    launch.strategies = FIXED_SIZE if keeps_size else ""
    if replaces:
        launch.spares, launch.restarts = random.choice([0, 0, 1]), 4

    # The smallest size that the job may have by now. Ranks with no microbatch stand by.
    size = min(world, script.microbatches // shape.unit * shape.unit)
    launch.variables |= {"AWAITED_SIZE": size} if replaces else {}
    # A start-up collective needs all ranks, so a death in it needs a replacement.
    may_die_in_start_up = replaces or not script.has("start_up")
    # Until a script has made its Training, a fault in its collectives ends the job.
    recovers_at_once = not script.has("before_training")
    if (
        replaces
        and recovers_at_once
        and first_step == 1
        and size > shape.unit
        and random.random() < 0.08
    ):
        launch.faults.append("die@start-up")
        size -= 0 if keeps_size else shape.unit
    # Leave two steps between faults, or one might come before the job has recovered from the last.
    steps = range(first_step + len(launch.faults) + random.randrange(3), last_step + 1, 3)
    for step in sorted(random.sample(steps, min(len(steps), random.choice([0, 1, 1, 2, 2, 3])))):
        has_replica = size > shape.unit
        kind = (
            random.choice(["kill"] * 5 + ["abort", "abort", "bitflip"]) if has_replica else "abort"
        )
        where = f"rank={random.randrange(size)},step={step}"
        # A step that ends with growth does not reach the point "publish".
        points = [each for each in _POINTS if each != "publish" or keeps_size or not replaces]
        choices = [f"{kind}@{where},point={point}" for point in points]
        is_past_start_up = step > 1 or (recovers_at_once and may_die_in_start_up)
        if shape.parallelism == "ddp" and size > 1 and is_past_start_up:
            choices += [f"{kind}@{where},op=all_reduce"] * 2
        if kind == "kill":
            choices += [f"die@after step {step}"] * 3 * (step in shape.last_steps[:-1])
            choices += [f"die@section after step {step}"] * 5 * (step in script.sections)
            choices += [f"die@update of step {step}"]
            size -= 0 if keeps_size else shape.unit
        launch.faults.append(f"bitflip@{where}" if kind == "bitflip" else random.choice(choices))
    if launch.faults and "kill" in launch.faults[-1] and random.random() < 0.15:
        points = ["decided", "repaired"] if step > 1 else ["decided"]  # Step 1 starts afresh.
        launch.faults.append(f"abort@point={random.choice(points)}")
    return launch
