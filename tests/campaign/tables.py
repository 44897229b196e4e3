"""Prints the results as Markdown."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any

Record = dict[str, Any]

TRANSPORTS = {"auto": "Shared memory", "ucx": "UCX"}
CPP_PROGRAMS = ("chaos_worker", "regroup-train")
FINDINGS = {
    "hang": "Hangs",
    "death": "Survivors that crashed or were evicted",
    "exit": "Jobs that ended badly",
    "loss": "Stops that lost a committed step",
    "redo": "Jobs that redid steps though a copy was left",
    "divergence": "Results that differ",
    "account": "Roll-backs and repairs that no fault explains",
}


def fired(record: Record, *kinds: str) -> int:
    return sum(record["kinds"].get(kind, {}).get("fired", 0) for kind in kinds)


def in_pytorch(record: Record) -> int:
    return 0 if record["program"] in CPP_PROGRAMS else int(record["fired"])


def outside_workers(record: Record) -> int:
    """The faults of hosts, links, launchers, the lease store and the disk."""
    return fired(
        record, *record["kinds"] if record["hosts"] > 1 else ("orphan", "full", "readonly")
    )


def by_default(record: Record) -> int:
    """The faults of a job with no setting but its size. Those after a stop do not count, since the
    job was resumed with a --checkpoint-dir."""
    return 0 if record["settings"] else int(record["in_first_launch"])


def shortfalls(records: list[Record]) -> list[str]:
    """The campaign's goals that these jobs do not meet."""
    total = sum(record["fired"] for record in records)
    goals = [
        ("faults", total, 30_000),
        ("faults in PyTorch", sum(map(in_pytorch, records)), 5000),
        ("faults outside the workers", sum(map(outside_workers, records)), 2000),
        ("faults with default settings", sum(map(by_default, records)), (total + 1) // 2),
    ]
    return [f"{count:,} of {goal:,} {what}" for what, count, goal in goals if count < goal]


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
    def total(count: Callable[[Record], int]) -> int:
        return sum(map(count, records))

    findings = Counter(each["kind"] for record in records for each in record["findings"])
    rows: list[list[object]] = [
        ["Jobs", len(records)],
        ["Of them, failed", total(lambda record: not record["passed"])],
        ["Stops, each followed by a resume", total(lambda record: record["launches"] - 1)],
        ["Of them, for a fault before `Training()`", total(lambda r: r.get("failed_starts", 0))],
        ["For a lack of restarts before a step", total(lambda r: r.get("starved_starts", 0))],
        ["With status 1, for a lost last copy", total(lambda r: r.get("fall_backs", 0))],
        ["Results compared with the reference's", total(lambda record: record["compared"])],
        ["Faults that fired", total(lambda record: record["fired"])],
        ["Of them, with default settings", total(by_default)],
        ["In PyTorch programs", total(in_pytorch)],
        ["On hosts, links, launchers, the lease store or the disk", total(outside_workers)],
        ["In bursts of two or three", total(lambda record: record["in_bursts"])],
        ["Bursts that could take a last copy", total(lambda record: record["overwhelming"])],
    ]
    rows += [[title, findings.pop(kind, 0)] for kind, title in FINDINGS.items()]
    rows += [[f"Other findings: {kind}", count] for kind, count in findings.items()]
    table(["", "Count"], rows)


def print_kinds(records: list[Record]) -> None:
    def row(title: str, kinds: list[str]) -> list[Any]:
        def total(key: str, chosen: Iterable[Record] = records) -> int:
            return sum(each["kinds"].get(kind, {}).get(key, 0) for each in chosen for kind in kinds)

        parts = [filter(in_pytorch, records), (each for each in records if each["hosts"] > 1)]
        by_part = [total("fired", part) for part in parts]
        return [title, total("fired"), total("in_recovery"), *by_part, total("withheld")]

    kinds = list(dict.fromkeys(kind for record in records for kind in record["kinds"]))
    rows = sorted((row(f"`{kind}`", [kind]) for kind in kinds), key=lambda r: r[1], reverse=True)
    head = ["Kind", "Fired", "In a recovery", "In PyTorch", "On several hosts", "Withheld"]
    table(head, [*rows, row("All", kinds)])


def print_programs(records: list[Record]) -> None:
    def row(program: object, faults: int) -> list[object]:
        jobs = [each for each in records if each["program"] == program]
        failed, error = (
            sum(not e["passed"] for e in jobs),
            max(e.get("difference", 0) for e in jobs),
        )
        return [program, len(jobs), faults, sum(map(by_default, jobs)), failed, f"{error:.1g}"]

    counts = sorted(faults_by(records, lambda record: record["program"]), key=lambda e: -e[1])
    head = ["Program", "Jobs", "Faults", "With default settings", "Failed", "Largest difference"]
    table(head, [row(*each) for each in counts])


def print_failures(records: list[Record]) -> None:
    rows = [
        [str(record["seed"]), record["program"], each["text"]]
        for record in records
        for each in record["findings"]
    ]
    if rows:
        table(["Seed", "Program", "Finding"], rows)


def transport_of(record: Record) -> str:
    named = record["settings"].get("REGROUP_TRANSPORT", "auto")
    return TRANSPORTS["ucx" if record["hosts"] > 1 else named]


def print_flatness(records: list[Record]) -> None:
    rows = [
        [transport_of(record), record["flatness"]["recoveries"], who]
        + [f"{early:,} → {late:,}" for early, late in record["flatness"][who].values()]
        for record in records
        if "flatness" in record
        for who in ("survivor", "launcher")
    ]
    head = ["Private KiB", "Shared KiB", "Descriptors", "Threads", "Mappings"]
    if rows:
        table(["Transport", "Recoveries", "Process", *head], rows)


def print_tables(records: list[Record]) -> None:
    print("Revisions:", ", ".join(sorted({record["revision"] for record in records})), "\n")
    print_totals(records)
    print_kinds(records)
    print_programs(records)
    across("Transport", "Faults", faults_by(records, transport_of))
    across("Ranks", "Faults", faults_by(records, lambda record: record["ranks"] * record["hosts"]))
    across("Mesh", "Faults", faults_by(records, lambda record: " ".join(record["mesh"]) or "dp"))
    across("Strategy", "Decisions", summed(records, "strategies").most_common())
    across("Point", "Faults", summed(records, "points").most_common())
    print_flatness(records)
    print_failures(records)
