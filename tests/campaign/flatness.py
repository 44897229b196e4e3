"""Looks for leaks in the resource use that `regroup chaos --survivor` has recorded."""

import json
import statistics
from pathlib import Path
from typing import Any

RECOVERIES = 1000
# Allocators and caches fill during the first recoveries.
WARM_UP = 100
WINDOW = 100
# What one recovery may leave behind, on average. UCX keeps two small records of each peer that it
# has known, and the heap grows in steps.
LIMITS = {
    "private_kib": 0.25,
    "shared_kib": 0.25,
    "descriptors": 0.005,
    "threads": 0.002,
    "mappings": 0.02,
}


def measure(footprints: Path) -> dict[str, Any]:
    """The medians over the first recoveries after the warm-up, and over the last."""
    samples = [json.loads(line) for line in footprints.read_text().splitlines()]
    last = samples[-1]["recoveries"]
    early = [each for each in samples if WARM_UP < each["recoveries"] <= WARM_UP + WINDOW]
    late = [each for each in samples if each["recoveries"] > last - WINDOW]
    record: dict[str, Any] = {"recoveries": last}
    for who in ("survivor", "launcher"):
        record[who] = {
            what: [
                statistics.median_low(each[who][what] for each in part) for part in (early, late)
            ]
            for what in (LIMITS if early else ())
        }
    return record


def complaints(record: dict[str, Any]) -> list[str]:
    if record["recoveries"] < RECOVERIES:
        return [f"only {record['recoveries']} recoveries"]
    span = record["recoveries"] - WARM_UP - WINDOW
    return [
        f"the {who}'s {what} went from {early} to {late}"
        for who in ("survivor", "launcher")
        for what, (early, late) in record[who].items()
        if late - early > LIMITS[what] * span
    ]
