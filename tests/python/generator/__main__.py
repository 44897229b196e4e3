"""Trains generated scripts through faults, and compares each with its result in one process."""

import argparse
import gc
import shutil
import sys
import time
from collections import Counter
from pathlib import Path

import torchdata.stateful_dataloader  # noqa: F401
from generator import trial
from jobs import BUILD


def main():
    parser = argparse.ArgumentParser(prog="scripts/generated", description=__doc__)
    parser.add_argument("first", type=int, help="the first seed")
    parser.add_argument("count", type=int, nargs="?", default=1)
    parser.add_argument("--seconds", type=float, default=1e9, help="begin no seed after that long")
    parser.add_argument("--folder", type=Path, default=BUILD / "generated", help="for failures")
    arguments = parser.parse_args()

    gc.collect()
    gc.freeze()  # A worker then copies fewer of this process's pages.
    began, counts, faults = time.monotonic(), Counter(), 0
    for seed in range(arguments.first, arguments.first + arguments.count):
        if time.monotonic() - began > arguments.seconds:
            break
        folder = arguments.folder.resolve() / str(seed)
        shutil.rmtree(folder, ignore_errors=True)
        verdict = trial.run(seed, folder)
        counts[verdict.kind] += 1
        counts["right with a mistake"] += verdict.kind == "right" and bool(verdict.mistake)
        faults += verdict.faults
        if verdict.kind == "failed":
            print(f"seed {seed} has failed: {verdict.why}; see {folder}", flush=True)
        else:
            shutil.rmtree(folder)
    print(
        f"{counts['right']} scripts are right ({counts['right with a mistake']} in spite of a "
        f"mistake), {counts['refused']} were refused for theirs, and {counts['failed']} have "
        f"failed, with {faults} faults in {time.monotonic() - began:.0f} s"
    )
    return 1 if counts["failed"] or not counts["right"] else 0


sys.exit(main())
