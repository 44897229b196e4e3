"""Runs the jobs of scripts/campaign."""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import flatness
import plan
from plan import BUILD, ROOT, Job, words
from tables import Record, print_tables

REGROUP = BUILD / "bin/regroup"
# `regroup chaos` detects hangs inside the launcher, so a hung launcher needs this outer limit.
JOB_LIMIT = words("timeout", "--foreground", "--signal=INT", "--kill-after=10", 900)
TIMED_OUT = 124


def environment_of(variables: dict[str, str]) -> dict[str, str]:
    theirs = ("REGROUP_", "HIGH_AVAILABILITY", "RANK", "WORLD_SIZE", "MASTER_")
    inherited = {key: value for key, value in os.environ.items() if not key.startswith(theirs)}
    ours = {"UCX_NET_DEVICES": "lo", "OMP_NUM_THREADS": "1", "PYTHONPATH": str(BUILD / "python")}
    return inherited | ours | variables


class References:
    """The results of runs with no fault, each made once."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._results: dict[tuple[str, ...], Path] = {}
        self._locks: defaultdict[tuple[str, ...], threading.Lock] = defaultdict(threading.Lock)

    def of(self, job: Job) -> Path:
        command = (*words(REGROUP, "run", "-n", job.reference_ranks, "--"), *job.command)
        with self._locks[command]:
            if command not in self._results:
                folder = Path(tempfile.mkdtemp(dir=self._folder))
                subprocess.run(
                    [*JOB_LIMIT, *command],
                    cwd=folder,
                    env=environment_of({"REGROUP_RUN_DIR": "run"}),
                    stdout=subprocess.DEVNULL,
                    check=True,
                )
                self._results[command] = folder / "result"
            return self._results[command]


def unexplained(record: Record) -> list[str]:
    """Lists roll-backs, repairs and aborts that the injected faults do not account for."""

    def fired(*kinds: str) -> int:
        return sum(record["kinds"].get(kind, {}).get("fired", 0) for kind in kinds)

    causes, texts = record["causes"], []
    if record["strategies"].get("roll back") and not record["overwhelming"]:
        texts.append("the job rolled back, though a copy of all state was left")
    if causes.get("memory", 0) > fired("bitflip", "poison"):
        texts.append("more memory was found damaged than was")
    if causes.get("application", 0) > fired("abort", "throw"):
        texts.append("more steps were aborted than by a fault")
    return texts


def run(job: Job, folder: Path, references: References) -> Record:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    shutil.copy(references.of(job), folder / "expected")
    command = words(REGROUP, "chaos", "--seed", job.seed, "-n", job.ranks, *job.flags, "--json")
    command += words("--patience", "60s", "--run-dir", "run", "--result", "result")
    command += words("--expect", "expected", "--", *job.command, *job.quirks)
    with (folder / "output").open("w") as output:
        done = subprocess.run(
            JOB_LIMIT + command,
            cwd=folder,
            env=environment_of(job.environment),
            stdout=subprocess.PIPE,
            stderr=output,
            check=False,
        )
    if done.returncode != TIMED_OUT and b'"interrupted"' in done.stdout:
        raise KeyboardInterrupt
    if done.stdout:
        record = json.loads(done.stdout)
    else:
        finding = {"kind": "exit", "text": f"regroup chaos itself ended with {done.returncode}"}
        record = {"seed": job.seed, "fired": 0, "in_bursts": 0, "compared": False}
        record |= {"kinds": {}, "points": {}, "causes": {}, "strategies": {}, "findings": [finding]}
    record |= {"program": job.program, "ranks": job.ranks, "mesh": job.mesh}
    record |= {"transport": job.transport, "allowed": job.strategies}

    if job.seed >= plan.FIRST_BRIEF:  # A brief job may end before any fault is survivable.
        record["findings"] = [each for each in record["findings"] if each["kind"] != "no fault"]
    record["findings"] += [{"kind": "account", "text": text} for text in unexplained(record)]
    if job.seed in plan.FLATNESS and not record["findings"]:
        record["flatness"] = flatness.measure(folder / "run/footprints.jsonl")
        complaints = flatness.complaints(record["flatness"])
        record["findings"] += [{"kind": "growth", "text": text} for text in complaints]
    record["passed"] = not record["findings"]
    if record["passed"]:
        shutil.rmtree(folder)
    return record


def read_records(results: Path) -> list[Record]:
    lines = results.read_text().splitlines() if results.exists() else []
    return [json.loads(line) for line in lines]


def seed_range(text: str) -> range:
    first, _, last = text.partition("-")
    return range(int(first), int(last or first) + 1)


def main() -> int:
    parser = argparse.ArgumentParser("scripts/campaign")
    parser.add_argument("--seeds", type=seed_range, default=plan.SEEDS)
    parser.add_argument("--jobs", type=int, choices=range(1, 257), default=6, metavar="N")
    parser.add_argument("--start-for", type=float, default=float("inf"))
    parser.add_argument("--results", type=Path, default=BUILD / "campaign/results.jsonl")
    arguments = parser.parse_args()
    results = arguments.results.resolve()
    results.parent.mkdir(parents=True, exist_ok=True)
    describe = ["git", "describe", "--always", "--dirty", "--abbrev=7"]
    revision = subprocess.check_output(describe, cwd=ROOT, text=True).strip()
    finished = {record["seed"] for record in read_records(results)}
    last_start = time.monotonic() + arguments.start_for
    writing = threading.Lock()

    def attempt(seed: int) -> None:
        if time.monotonic() > last_start:
            return
        record = run(plan.draw(seed), results.parent / f"seed-{seed}", references)
        with writing, results.open("a") as file:
            print(json.dumps(record | {"revision": revision}), file=file)
            verdict = "; ".join(finding["text"] for finding in record["findings"]) or "passed"
            print(f"seed {seed}: {record['fired']} faults, {verdict}", file=sys.stderr)

    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(arguments.jobs) as pool:
        references = References(Path(folder))
        list(pool.map(attempt, [seed for seed in arguments.seeds if seed not in finished]))

    records = read_records(results)
    if any(record["fired"] for record in records):
        print_tables(records)
    return 0 if all(record["passed"] for record in records) else 1


if __name__ == "__main__":
    sys.exit(main())
