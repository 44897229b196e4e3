"""Runs one seed's script through its plan, and judges it."""

import contextlib
import gc
import os
import random
import re
import warnings
from dataclasses import dataclass, replace

import forked_jobs
import torch
from generator import features, plans, serial
from generator.script import DISTRIBUTED_IMPORTS, IMPORTS

TOLERANCE = {"atol": 2e-5, "rtol": 1e-4}


@dataclass
class Verdict:
    seed: int
    kind: str
    """right, refused or failed."""
    mistake: str | None
    faults: int
    why: str = ""


def run(seed, folder):
    """Creates `folder`, and leaves the script, its plan and its logs there."""
    numbers = random.Random(seed)
    shape = plans.draw_shape(numbers)
    script = features.draw_script(numbers, shape)
    launches = plans.draw_launches(numbers, shape, script)
    text = IMPORTS + DISTRIBUTED_IMPORTS + script.text()
    (folder / "serial").mkdir(parents=True)
    (folder / "script.py").write_text(text)
    (folder / "plan").write_text("\n".join(map(repr, [script.mistake, shape, *launches])) + "\n")
    with contextlib.chdir(folder / "serial"), warnings.catch_warnings(action="ignore"):
        wanted = serial.run(script.text(), shape.world)
    gc.collect()  # Or workers would find the reference's schedulers and loaders.

    def program():
        names = {"__name__": "__main__"}
        warnings.simplefilter("ignore")
        exec(compile(text, folder / "script.py", "exec"), names)  # noqa: S102
        dist = names["dist"]
        ranks = dist.get_rank(), int(os.environ["RANK"]), dist.get_world_size()
        return {"results": names["results"], "logged": names["logged"], "ranks": ranks}

    verdict = Verdict(seed, "right", script.mistake, 0)
    try:
        for launch in launches:
            outcome = forked_jobs.run(folder, program, launch)
            verdict.faults += len(launch.faults) - len(outcome.unfired)
            if "UsageError" in outcome.log:
                refusal = re.search("UsageError: (.*)", outcome.log)[1]
                assert script.mistake, f"it has no mistake, and was refused: {refusal}"
                assert features.MISTAKES[script.mistake] in refusal, f"it was told: {refusal}"
                assert outcome.status != 0, "it was refused, and the job's status is 0"
                return replace(verdict, kind="refused")
            _check_launch(launch, outcome)
        assert any("weights" in each["results"] for each in outcome.results), "no result"
        _check_results(outcome, wanted)
        _check_files(folder)
    except (AssertionError, TimeoutError) as error:
        return replace(verdict, kind="failed", why=" ".join(str(error).split())[:200])
    return verdict


def _check_launch(launch, outcome):
    assert "Traceback" not in outcome.log, re.findall(r"\w+Error.*", outcome.log)[:1]
    assert outcome.status == (75 if launch.strategies == "dump" else 0), f"status {outcome.status}"
    assert not outcome.unfired, f"{outcome.unfired} never fired"
    has_flip = any(each.startswith("bitflip") for each in launch.faults)
    assert has_flip or not outcome.has_damage, "memory was called damaged"
    has_verdict = outcome.journal.events("coordinator", "judged")
    assert not has_verdict and "arithmetic" not in outcome.journal.causes, "arithmetic was doubted"
    for each in outcome.results:
        assert each["logged"] == sorted(set(each["logged"])), "an update has run twice"
        rank, first_rank, world = each["ranks"]
        assert world < launch.world or rank == first_rank or launch.strategies == "", "a rank moved"


def _check_results(outcome, wanted):
    for each in outcome.results:
        for name, value in each["results"].items():
            if each["ranks"][0] == 0 or not name.startswith("rank 0"):
                _compare(name, value, wanted[name])


def _check_files(folder):
    for path in (folder / "serial").glob("*.pt"):
        assert (folder / path.name).exists(), f"{path.name} was not written"
        _compare(path.name, torch.load(folder / path.name), torch.load(path))


def _compare(name, value, wanted):
    torch.testing.assert_close(value, wanted, **TOLERANCE, msg=lambda text: f"{name}: {text}")
