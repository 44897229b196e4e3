"""The fixed cost of an operation."""

from .. import google_benchmark
from ..lab import Lab, Samples
from ..report import Report, Section


def measure(lab: Lab) -> None:
    google_benchmark.measure(lab, "regroup-bench-gate")


def report(samples: Samples) -> Report:
    return Report([google_benchmark.nanoseconds(samples)])


SECTION = Section("gate", "The fixed cost of an operation, with no transport", measure, report)
