"""A kill while Hugging Face's Trainer fine-tunes a pretrained model, under Regroup and torchrun."""

from dataclasses import astuple, dataclass
from statistics import median

from .. import torch_jobs
from ..figures import number, spread
from ..lab import Lab, Line, Run, Samples
from ..places import PEER_SOURCES, PRETRAINED, PYTHON, ROOT
from ..report import Report, Section, table

RANKS = 2
SAVE_EVERY = 4
WARM_UP = 5  # Steps that are not timed: the heap grows, and the first is audited.
SINCE_SAVE = 2  # The steps from the last checkpoint to a kill.
SCRIPT = [PEER_SOURCES / "pretrained_trainer.py", PRETRAINED, ROOT / "LICENSE", SAVE_EVERY]

STEP, REDONE = "A step with no fault and no save, s", "Finished steps that are redone"
MEASURES = [
    "Kill to the next new step, s",
    REDONE,
    "Kill to the first step, new or redone, s",
    "Kill to the first step of the victim's successor, s",
]


@dataclass(frozen=True)
class Outcome:
    """In the order of MEASURES."""

    new_step: float
    redone: int
    first_step: float
    whole: float


def outcome(lines: list[Line], fault_time: float) -> Outcome | None:
    """What the steps' lines say of a kill, or None if the recovery is not over."""
    before = [line for line in lines if line["time"] <= fault_time]
    after = [line for line in lines if line["time"] > fault_time]
    reached = max(line["step"] for line in before)
    old = {line["pid"] for line in before}
    joined = [line["time"] for line in after if line["pid"] not in old]
    # With a later step in the log, every rank that had a part in the new one has logged it.
    if not joined or all(line["step"] <= reached + 1 for line in after):
        return None

    def done(step: int) -> float:
        return float(max(line["time"] for line in after if line["step"] == step) - fault_time)

    steps = {line["step"] for line in after}
    redone = sum(step <= reached for step in steps)
    return Outcome(done(reached + 1), redone, done(min(steps)), min(joined) - fault_time)


def await_turn(run: Run) -> list[Line]:
    """Until all ranks have just finished a step after which a kill is due. Returns its lines."""

    def due() -> list[Line] | None:
        last = run.lines("step")[-RANKS:]
        if len(last) < RANKS or len({line["step"] for line in last}) > 1:
            return None
        step = last[0]["step"]
        return last if step > WARM_UP + 1 and step % SAVE_EVERY == SINCE_SAVE else None

    return run.until("a kill was due", due)


def time_kill(run: Run, rank: int) -> Outcome:
    fault_time = run.strike(next(line["pid"] for line in await_turn(run) if line["rank"] == rank))
    return run.until("it had recovered", lambda: outcome(run.lines("step"), fault_time))


def time_kills(lab: Lab, run: Run, system: str, kills: int) -> None:
    await_turn(run)
    done = {line["step"]: line["time"] for line in run.lines("step")}
    calm = [step for step in done if step > WARM_UP and (step - 1) % SAVE_EVERY != 0]
    lab.record(f"{STEP}/{system}", *(done[step] - done[step - 1] for step in calm))
    for kill in range(kills):
        for what, value in zip(MEASURES, astuple(time_kill(run, kill % RANKS)), strict=True):
            lab.record(f"{what}/{system}", value)


def measure(lab: Lab) -> None:
    kills = lab.choose(RANKS, 1)
    with lab.run(patience=60 + 60 * kills) as run:
        run.launch(["--auto", "--nproc-per-node", RANKS], [PYTHON, *SCRIPT])
        time_kills(lab, run, "Regroup", kills)
    with lab.peer("torchrun"), lab.run(patience=60 + 60 * kills) as run:
        torch_jobs.torchrun(run, RANKS, 2 * kills, *SCRIPT)
        time_kills(lab, run, "torchrun", kills)


def report(samples: Samples) -> Report:
    rows = []
    for what in [*MEASURES, STEP]:
        ours, theirs = samples[f"{what}/Regroup"], samples.get(f"{what}/torchrun", [])
        show = (lambda counts: f"{max(counts):g}") if what == REDONE else spread
        ratio = f"{number(median(theirs) / median(ours))}×" if theirs and "Kill" in what else ""
        rows.append([what, show(ours), show(theirs) if theirs else "", ratio])
    return Report([table(["Measure", "Regroup", "torchrun", "Speed-up"], rows)])


SECTION = Section(
    "trainer",
    "A kill under Hugging Face's Trainer, against torchrun",
    measure,
    report,
    ("PyTorch", "transformers"),
)
