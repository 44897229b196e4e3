"""Installs the peers, runs each in turn beside Regroup, and writes bench/RESULTS.md.

A full run takes about 50 minutes on two cores, which should have nothing else to do. Sections that
are not named keep their results. The exit status is 1 if a section could not be measured; a missed
target is only reported. With REGROUP_BIN set, the programs are taken from there and not built.
"""

import argparse
import os
import sys

from . import install, page, results
from .lab import Failure, isolate
from .places import DOCS, FIGURES, MATPLOTLIB, PAGE, PYTHON, QUICK_DOCS, ROOT
from .report import Section
from .sections import SECTIONS


def parse_arguments() -> tuple[argparse.Namespace, list[Section]]:
    parser = argparse.ArgumentParser(
        prog="bench/compare",
        description=__doc__,
        epilog="sections:\n" + "\n".join(f"  {each.name:12} {each.summary}" for each in SECTIONS),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("sections", nargs="*", metavar="SECTION", help="by default, all")
    parser.add_argument(
        "--quick", action="store_true", help="take few, small samples, and write to build/compare/"
    )
    parser.add_argument(
        "--page-only", action="store_true", help="write the page again from the stored results"
    )
    parser.add_argument("--isolated", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_intermixed_args()

    known = {section.name: section for section in SECTIONS}
    for name in arguments.sections:
        if name not in known:
            parser.error(f"{name!r} is not one of {', '.join(known)}")
    if arguments.page_only and arguments.sections:
        parser.error("--page-only measures nothing, so it takes no section")
    if arguments.isolated and os.getpid() != 1:
        parser.error("--isolated is only for bench/compare's own use")
    names = [] if arguments.page_only else dict.fromkeys(arguments.sections or known)
    return arguments, [known[name] for name in names]


def announce(section: Section, result: results.Result) -> None:
    for target in section.report(result.samples).targets:
        print(f"  {target.verdict}: {target.measure}: {target.result} (target {target.goal})")
    warning = ": too much to trust the figures" if result.other_work > results.QUIET else ""
    print(f"  {result.seconds} s; other work took {result.other_work:.0%}{warning}")


def compare(sections: list[Section], quick: bool) -> int:
    folder = QUICK_DOCS if quick else DOCS
    (folder / FIGURES).mkdir(parents=True, exist_ok=True)
    path = folder / FIGURES / "results.json"
    stored = results.load(path)

    def write_page() -> None:
        page.write((DOCS / PAGE).read_text(encoding="utf-8"), SECTIONS, stored, folder)

    write_page()  # A missing marker is better found now than at the end.
    failed = []
    try:
        for section in sections:
            print(f"{section.name}: {section.summary}", flush=True)
            try:
                stored[section.name] = results.measure(section, quick)
            except Failure as failure:
                print(f"  not measured: {failure}", file=sys.stderr)
                failed.append(section.name)
            else:
                results.store(stored, path)
                announce(section, stored[section.name])
    finally:
        write_page()  # With what has been measured, even after an interrupt.
    print(f"Wrote {folder / PAGE}")
    if failed:
        print(f"Not measured: {', '.join(failed)}", file=sys.stderr)
    return int(bool(failed))


def main() -> int:
    arguments, sections = parse_arguments()
    try:
        if arguments.isolated:
            return compare(sections, arguments.quick)
        install.everything({peer for each in sections for peer in each.peers}, bool(sections))
        command = [str(PYTHON), str(ROOT / "bench/compare"), "--isolated", *sys.argv[1:]]
        isolate(command, {"PYTHONPATH": str(MATPLOTLIB)})
    except Failure as failure:
        print(f"bench/compare: {failure}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
