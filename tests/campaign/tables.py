"""Prints the results as Markdown."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any

Record = dict[str, Any]

TRANSPORTS = {"auto": "Shared memory", "ucx": "UCX"}
FINDINGS = {
    "hang": "Hangs",
    "death": "Survivors that crashed or were evicted",
    "exit": "Jobs that ended badly",
    "loss": "Stops that lost a committed step",
    "divergence": "Results that differ",
    "account": "Roll-backs and repairs that no fault explains",
}


def table(head: Sequence[object], rows: Iterable[Sequence[object]]) -> None:
    def line(cells: Iterable[object]) -> str:
        return "| " + " | ".join(f"{c:,}" if isinstance(c, int) else str(c) for c in cells) + " |"

    print(line(head), "|---" * len(head) + "|", *map(line, rows), "", sep="\n")


def across(title: str, unit: str, counts: Iterable[tuple[object, int]]) -> None:
    names, numbers = zip(*counts, strict=True)
    table([title, *names], [[unit, *numbers]])


def summed(records: list[Record], key: str) -> Counter[str]:
    return sum((Counter(record[key]) for record in records), Counter())


def faults_by(records: list[Record], label: Callable[[Record], object]) -> list[tuple[object, int]]:
    counts: Counter[Any] = Counter()
    for record in records:
        counts[label(record)] += record["fired"]
    return sorted(counts.items())


def print_totals(records: list[Record]) -> None:
    findings = Counter(each["kind"] for record in records for each in record["findings"])
    rows: list[list[object]] = [
        ["Jobs", len(records)],
        ["Of them, too brief for any fault", sum(r["passed"] and not r["fired"] for r in records)],
        ["Faults that fired", sum(record["fired"] for record in records)],
        ["Of them, in bursts of two or three", sum(record["in_bursts"] for record in records)],
        ["Results compared with a fault-free run's", sum(record["compared"] for record in records)],
    ]
    rows += [[title, findings.pop(kind, 0)] for kind, title in FINDINGS.items()]
    rows += [[f"Other findings: {kind}", count] for kind, count in findings.items()]
    table(["", "Count"], rows)


def print_kinds(records: list[Record]) -> None:
    def row(title: str, kinds: list[str]) -> list[object]:
        def total(key: str, chosen: Iterable[Record]) -> int:
            return sum(each["kinds"].get(kind, {}).get(key, 0) for each in chosen for kind in kinds)

        parts = [[each for each in records if each["transport"] == name] for name in TRANSPORTS]
        parts.append([each for each in records if each["program"].startswith("PyTorch")])
        by_part = [total("fired", part) for part in parts]
        return [title, total("fired", records), total("in_recovery", records), *by_part]

    kinds = list(dict.fromkeys(kind for record in records for kind in record["kinds"]))
    rows = sorted((row(f"`{kind}`", [kind]) for kind in kinds), key=lambda r: r[1], reverse=True)
    head = ["Kind", "Fired", "In a recovery", *TRANSPORTS.values(), "PyTorch"]
    table(head, [*rows, row("All", kinds)])


def print_flatness(records: list[Record]) -> None:
    rows = [
        [TRANSPORTS[record["transport"]], record["flatness"]["recoveries"], who]
        + [f"{early:,} → {late:,}" for early, late in record["flatness"][who].values()]
        for record in records
        if "flatness" in record
        for who in ("survivor", "launcher")
    ]
    head = ["Private KiB", "Shared KiB", "Descriptors", "Threads", "Mappings"]
    table(["Transport", "Recoveries", "Process", *head], rows)


def print_tables(records: list[Record]) -> None:
    print("Revisions:", ", ".join(sorted({record["revision"] for record in records})), "\n")
    print_totals(records)
    print_kinds(records)
    across("Program", "Faults", faults_by(records, lambda record: record["program"]))
    across("Ranks", "Faults", faults_by(records, lambda record: record["ranks"]))
    across("Mesh", "Faults", faults_by(records, lambda record: " ".join(record["mesh"]) or "dp"))
    across("`HIGH_AVAILABILITY`", "Faults", faults_by(records, lambda record: record["allowed"]))
    across("Strategy", "Decisions", summed(records, "strategies").most_common())
    across("Point", "Faults", summed(records, "points").most_common())
    print_flatness(records)
