"""The harness of bench/compare. Nothing here is timed."""

import json
import os
import random
import signal
import sys
from collections import Counter
from dataclasses import astuple, replace
from pathlib import Path

import pytest

sys.path.insert(0, str(Path(__file__).parents[2] / "bench"))

from comparison import contest, page, places, projection, results
from comparison.figures import Estimate, number, ratio_of_medians
from comparison.lab import Failure, Lab
from comparison.report import at_least, at_most
from comparison.sections import SECTIONS, goodput, recovery, trainer
from comparison.steps import Commit, StepLog


@pytest.fixture
def lab(tmp_path):
    return Lab(quick=False, scratch=tmp_path)


def test_only_the_text_between_markers_changes():
    text = "a\n<!-- begin x -->\nold\n<!-- end x -->\nb"
    assert page.fill(text, "x", r"\1") == text.replace("old", r"\1")
    with pytest.raises(Failure, match="begin y"):
        page.fill(text, "y", "")


def test_the_page_has_every_section_and_the_stored_results_still_report():
    text = (places.DOCS / places.PAGE).read_text()
    stored = results.load(places.DOCS / places.FIGURES / "results.json")
    for section in SECTIONS:
        assert f"\n## {section.name}\n" in text.lower()
        between = text.split(f"<!-- begin {section.name} -->")[1].split("<!-- end")[0]
        if result := stored.get(section.name):
            assert not result.quick
            assert all(table in between for table in section.report(result.samples).tables)
        else:
            assert "Not measured" in between
    assert projection.report({name: result.samples for name, result in stored.items()}) in text


def test_a_page_can_be_written_with_no_samples(tmp_path):
    page.write((places.DOCS / places.PAGE).read_text(), SECTIONS, {}, tmp_path)
    assert (tmp_path / places.PAGE).read_text().count("Not measured yet") == len(SECTIONS) + 2


def test_results_come_back_and_another_version_is_refused(tmp_path):
    path = tmp_path / "results.json"
    stored = {"x": results.Result("day", "abc", "m", [], False, 1, 0, ["[1]"], {"a": [1e-7, -2]})}
    results.store(stored, path)
    assert results.load(path) == stored
    path.write_text(json.dumps({"version": 99}))
    with pytest.raises(Failure, match="version 99"):
        results.load(path)


def test_figures_and_verdicts():
    assert [number(x) for x in (0.012345, 9.996, 21949)] == ["0.0123", "10.0", "21,900"]
    assert str(Estimate.of([1, 2, 3])) == "2.00 ± 2.48"
    assert at_least("", 1.49, 1.5, "").verdict == "missed"
    assert at_most("", Estimate(0.9, 0.05), 1, "").verdict == "met"
    assert at_most("", Estimate(0.9, 0.2), 1, "").verdict == "met, within the noise"
    assert at_least("", None, 1, "").verdict == "not measured"


def test_each_cell_is_set_against_its_own_best_peer_turn_by_turn(lab, monkeypatch):
    monkeypatch.setattr(contest, "RANKS", [2])
    monkeypatch.setattr(contest, "CELLS", [("all_reduce", 8), ("broadcast", 8)])
    launches = Counter()

    def contender(name, **us):
        def start(lab, run, ranks, cells):
            [(op, _)] = cells
            launches[name, op] += 1
            slowness = 1 + launches[name, op] % 3  # The machine's speed changes between turns.
            run.start("echo", json.dumps({"us": us[op] * slowness, "wrong": 0}))

        return start

    peers = {
        "a": contender("a", all_reduce=4, broadcast=9),
        "b": contender("b", all_reduce=9, broadcast=2),
    }
    contest.measure(lab, contender("Regroup", all_reduce=1, broadcast=2), peers)
    report = contest.report(lab.samples, "", 1, 1)
    assert [each.result for each in report.targets] == ["2.00×", "1.00×"]
    assert "in 2 of 2 cells" in report.tables[1]
    assert [launches["a", "all_reduce"], launches["b", "all_reduce"]] == [contest.TURNS, 3]
    assert launches["a", "broadcast"] == 1


def test_a_peer_that_hangs_is_noted_and_leaves_no_process(lab):
    with lab.peer("slow"), lab.run(patience=60) as run:
        run.start("sh", "-c", """setsid sleep 600 & echo '{"pid": '$!'}'; wait""")
        child = run.await_lines("pid", 1, "it had forked")[0]["pid"]
        assert child in run.pids()
        handle = Path(f"/proc/{child}/stat")
        run.fail("hangs")
    assert lab.mishaps == ["slow: sh hangs"]
    with lab.run() as run:
        run.start("sh", "-c", f"while grep -qs ') [RS]' {handle}; do sleep 0.01; done")
        run.wait()
    with pytest.raises(Failure, match="took more than 0.1 s"), lab.run(patience=0.1) as run:
        run.start("sleep", 600)
        run.wait()


def test_a_recovery_ends_with_the_slowest_survivors_first_step_of_their_own(lab):
    # Rank 2 dies at time 1.5. The others roll step 2 forward, and compute step 3 without it.
    lines = [(1, 0, 3, [1, 1, 1]), (2, 0, 3, [2, 2]), (3, 1, 2, [3, 3.5]), (4, 1, 2, [4, 4])]
    with lab.run() as run:
        (run.folder / "log").mkdir()
        with (run.folder / "log/all.jsonl").open("w") as file:
            for step, generation, world, times in lines:
                for rank, time in enumerate(times):
                    line = {"step": step, "generation": generation, "world": world, "rank": rank}
                    print(json.dumps(line | {"pid": 10 + rank, "time": time}), file=file)
            file.write('{"step": 5, "gen')
        assert StepLog(run).await_successor(12, 1.5) == Commit(3, 1, 3.5, (10, 11))


def test_goodput_finds_a_planted_loss():
    def commit(step):
        generation = (step > 150) + (step > 160)
        pids = [(1, 2, 3, 4), (1, 2, 3), (1, 2, 3, 5)][generation]
        return Commit(step, generation, step + 7 * generation, pids)

    commits = [commit(step) for step in range(1, 400)]
    assert goodput.seconds_lost(commits, victim=4, fault_time=150.5) == pytest.approx(14)


def test_trials_are_spread_evenly():
    turns = recovery.take_turns({"a": 4, "b": 2, "c": 1})
    assert "".join(name for name, _ in turns) == "abacaba"
    assert [trial for name, trial in turns if name == "a"] == [0, 1, 2, 3]


def test_each_peer_is_compared_at_its_best_and_a_missing_one_is_left_out():
    times = {"Regroup, PyTorch": 0.02, "torchft, defaults": 5, "torchft, tuned": 0.1}
    samples = {f"{recovery.STEP}/{name}": [seconds] for name, seconds in times.items()}
    rows = recovery.ratio_table(samples).splitlines()[2:]
    assert rows == [f"| torchft, tuned | {recovery.STEP} | 100 | 20.0 | 5.00× |"]
    assert ratio_of_medians([2, 4, 6], [2]) == "2.00× [1.00, 3.00]"


def test_forked_scripts_get_their_own_arguments_and_their_end_is_noticed(lab, tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import json, os, signal, sys\n"
        "said = [sys.argv[1], os.environ['WHO'], 'colorsys' in sys.modules, os.getcwd()]\n"
        "os.write(1, json.dumps({'said': said, 'pid': os.getpid()}).encode() + b'\\n')\n"
        "signal.pause()\n"
    )
    with lab.fork_server("colorsys") as server:
        for _ in range(2):
            with lab.run() as run:
                run.fork(server, ([script, 1], {"WHO": "a"}), ([script, 2], {"WHO": "b"}))
                lines = run.await_lines("said", 2, "both had started")
                said = sorted(line["said"] for line in lines)
                assert said == [[*each, True, str(run.folder)] for each in ("1a", "2b")]
                run.strike(lines[0]["pid"])
                run.until("its end", lambda: len(run.pids()) == 1 or None)
                os.kill(lines[1]["pid"], signal.SIGKILL)
                with pytest.raises(Failure, match="script.py ended before more"):
                    run.await_lines("said", 3, "more")
    refused = pytest.raises(Failure, match="(?s)imports failed.*no_such_peer")
    with lab.fork_server("no_such_peer") as server, lab.run() as run, refused:
        run.fork(server, ([script, 1], {}))


def test_a_recovery_after_a_false_alarm_is_not_timed(lab, monkeypatch):
    steady, evicted = Commit(10, 0, 1, (10, 11, 12)), Commit(11, 1, 2, (10, 11))
    with lab.run() as run:
        log = StepLog(run)
        monkeypatch.setattr(run, "strike", lambda *_: 3)
        monkeypatch.setattr(log, "await_steady", lambda *_: steady)
        monkeypatch.setattr(log, "commits", lambda: [steady, evicted, Commit(12, 1, 4, (10, 11))])
        with pytest.raises(Failure, match="took a healthy rank for dead"):
            log.time_recovery(3, 2)


def test_redone_steps_are_not_new_ones():
    def after_a_kill_at_10(*rows):
        rows = [(6, 1, 9), (6, 2, 9), *rows]
        return trainer.outcome([dict(zip(["step", "pid", "time"], row)) for row in rows], 10)

    restarted = [(step, pid, 15 + step + pid / 4) for step in (5, 6, 7, 8) for pid in (3, 4)]
    assert after_a_kill_at_10(*restarted) == trainer.Outcome(13, 2, 11, 10.75)
    assert after_a_kill_at_10(*restarted[:5]) is None
    shrunk = [(7, 2, 12), (8, 2, 14)]
    assert after_a_kill_at_10(*shrunk) is None
    assert after_a_kill_at_10(*shrunk, (9, 3, 17)) == trainer.Outcome(2, 0, 2, 7)


GIVEN = projection.Inputs(
    between_faults=10_000,
    detection=5,
    hang_share=0.1,
    hang_timeout=600,
    restart=300,
    save=50,
    stall=0.5,
    step=6,
    decision=1,
    spare=60,
    transfer=3,
    communicators=30,
    fatal_share=0.1,
    host_overhead=0.02,
    gpu_overhead=0.05,
    snapshots=0.01,
)


def test_the_projection_adds_up_as_by_hand():
    on_host, on_gpu, asynchronous, synchronous = map(astuple, projection.outlooks(GIVEN).values())
    assert on_host == pytest.approx((0.9802 / 1.03, 65 + 6 + 94 + 35, 0.03), 1e-4)
    assert on_gpu == pytest.approx((0.9802 / 1.06, 200, 0.06), 1e-4)
    assert asynchronous == pytest.approx((0.9498, 65 + 300 + 50 + 100.5 / 2, 0.5 / 100), 1e-4)
    assert synchronous == pytest.approx((0.8709, 65 + 300 + 1050 / 2, 50 / 1000), 1e-4)
    level = projection.regroup(replace(GIVEN, snapshots=0), projection.break_even(GIVEN))
    assert level.goodput == pytest.approx(asynchronous[0])
    # A checkpoint cannot begin before the last is written.
    assert projection.restarting(replace(GIVEN, save=400), True).steady == 0.5 / 400


def test_the_projection_agrees_with_a_simulation_and_its_interval_is_the_best():
    between_faults, downtime, pause = 1000, 100, 20
    interval = projection.young(between_faults, pause)
    draw = random.Random(0)
    lives = [draw.expovariate(1 / between_faults) for _ in range(100_000)]
    kept = sum(max(life - downtime, 0) // (interval + pause) * interval for life in lives)
    goodput = projection.checkpointed(between_faults, downtime, pause, interval)
    assert goodput == pytest.approx(kept / sum(lives), 0.005)
    others = [projection.checkpointed(between_faults, downtime, pause, t) for t in range(1, 1000)]
    assert goodput == pytest.approx(max(others), 0.001)


def test_the_projection_reads_the_measurements():
    costs = {"defaults": [0.05], "one copy": [0.04], "unverified": [0.03], "fixed": [0.06]}
    measured = {
        "recovery": {recovery.FREEZE: [1.5]},
        "repair": {"repair": [2e9]},
        "overhead": costs | {"step": [1], "heartbeats": [0.02]},
        "shards": {"snapshot": [1], "interval": [200]},
        "planner": {"recovery/1024:seconds": [0.25]},
    }
    given = projection.inputs(measured, 1024)
    assert (given.detection, given.transfer, given.decision) == (5.5, 4, 0.25)
    assert (given.snapshots, given.host_overhead) == pytest.approx((0.005, 0.1 / 0.9))
    assert projection.report(measured) == "Not measured yet: run `bench/compare planner`."
