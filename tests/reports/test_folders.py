"""Reads run folders that are written here, by the format's description, so every time is known."""

import json
from collections.abc import Iterable

from support import HOSTILE, Case, Json


def event(kind: str, time: float, /, **fields: object) -> Json:
    return {"event": kind, "time": time, **fields}


def steps(first: int, last: int, began: float, generation: int = 0, name: str = "loss") -> Json:
    """The events of those steps, each of which takes a second."""
    loss = {"count": 1, "mean": 2.5, "min": 2.5, "max": 2.5}
    fields = {"generation": generation, "count": 1, "duration": 1, "scalars": {name: loss}}
    return [event("steps", began + 1 + n - first, last=n, **fields) for n in range(first, last + 1)]


def recovery(began: float, generation: int, step: int, received: int) -> list[Json]:
    """The events of one recovery, which takes two seconds."""
    return [
        event("entered", began, phase="stop"),
        event("entered", began + 0.25, phase="agree"),
        event("entered", began + 0.5, phase="rebuild"),
        event("seated", began + 0.5, generation=generation, rank=0, world=1),
        event("entered", began + 0.75, phase="repair"),
        event("entered", began + 1.75, phase="resume"),
        event("recovered", began + 2, generation=generation, step=step, bytes_received=received),
    ]


class Folders(Case):
    def write(
        self,
        member: int,
        events: Iterable[Json],
        *,
        launch: int = 1,
        host: str = "node",
        uptime: float = 0,
        skew: float = 0,
    ) -> None:
        """Member 0 is the coordinator. The host's two clocks are `uptime` and `skew` ahead."""
        role = "member" if member else "coordinator"
        preamble = {"format": "regroup-journal", "version": 1, "role": role, "clock": host}
        preamble |= {"time": uptime, "wall": 1_700_000_000 + skew}
        who = {"member": member or 1, "host": host, "device": "GPU-7", "pid": 100 + member}
        lines = [event("joined", 0, launch=launch, **who), *events]
        lines = [preamble, *({**each, "time": each["time"] + uptime} for each in lines)]
        self.trace.mkdir(parents=True, exist_ok=True)
        path = self.trace / f"{role}-{launch}-{member}.jsonl"
        path.write_text("".join(json.dumps(line) + "\n" for line in lines))

    def write_roll_back(self, text: str = "words", skew: float = 0) -> None:
        """Rank 1 hangs in step 11, and rank 0 goes back to step 6 and on to 14."""
        fault = {"cause": "hung", "member": 2, "rank": 1, "evidence": text}
        decision = {"generation": 1, "step": 10, "world": 1, "strategy": "roll back"}
        coordinator = [
            event("stack", 14, member=2, text=f"#0 {text}\n#1 main"),
            event("faulted", 14, **fault),
            event("decided", 14.5, summary=text, **decision),
            event("ended", 24, reason="finished"),
        ]
        self.write(0, coordinator)
        survivor = [event("seated", 0, rank=0, world=2), *steps(1, 10, 0, name=text)]
        survivor += [event("discarded", 14, step=11, duration=4), *recovery(14, 1, 6, 4096)]
        survivor += [*steps(7, 14, 16, 1, text), event("marked", 24, name=text, duration=1)]
        self.write(1, survivor)
        victim = [event("seated", 0, rank=1, world=2), *steps(1, 10, 0, name=text)]
        self.write(2, victim, host="other " + text, uptime=86400, skew=skew)

    def test_an_incident_is_accounted_for(self) -> None:
        self.write_roll_back()
        (incident,) = self.incidents()
        self.assert_has(incident, step=11, cause="hung", culprits=[1], strategy="roll back")
        self.assert_has(incident, steps_redone=5, bytes_repaired=4096, seconds=2, world=1)
        phases = {"stop": 0.25, "agree": 0.25, "rebuild": 0.25, "repair": 1, "resume": 0.25}
        self.assert_has(incident, phases=phases, time="2023-11-14T22:13:34.000Z")
        self.assert_has(incident["faults"][0], host="other words", device="GPU-7", pid=102)
        text = self.regroup("explain", "run")
        for part in (
            "1 incident in 24 s, up to step 14, goodput 58.3%; finished",
            "rank 1 hung in step 11",
            "process 102 on other words, device GPU-7",
            "5 steps redone, 4 KiB repaired",
            "#1 main",
        ):
            self.assertIn(part, text)
        page = self.page()
        self.assertIn("58.3%", page.text)
        self.assertEqual((page.count("lane"), page.count("fault")), (2, 1))

    def test_hosts_whose_clocks_disagree_are_aligned(self) -> None:
        self.write_roll_back(skew=-3600)
        starts = [each["ts"] for each in self.events() if each["name"] == "step 3"]
        self.assertEqual(starts, [2e6, 2e6])

    def test_a_fault_in_a_recovery_belongs_to_its_incident(self) -> None:
        def fault(time: float, generation: int, member: int, rank: int) -> Json:
            return event(
                "faulted", time, cause="died", generation=generation, member=member, rank=rank
            )

        def decision(time: float, generation: int, strategy: str) -> Json:
            return event(
                "decided", time, generation=generation, strategy=strategy, summary="did so"
            )

        coordinator = [fault(1, 0, 9, -1), fault(2, 0, 4, 3), decision(2, 1, "replace")]
        coordinator += [fault(3, 1, 2, 1), decision(3, 2, "shrink"), decision(5, 3, "grow")]
        self.write(0, [*coordinator, fault(9, 3, 3, 2)])
        self.write(1, [event("seated", 0, rank=0), *recovery(2, 2, 0, 0), *recovery(5, 3, 0, 0)])
        first, second = self.incidents()
        self.assert_has(first, culprits=[1, 3], strategy="shrink", outcome="recovered")
        self.assert_has(second, culprits=[2], strategy="none", outcome="unknown")
        changes = self.regroup("explain", "run").partition("Other changes")[2]
        self.assertIn("member 9, which had no rank", changes)
        self.assertIn("did so", changes)

    def test_a_straggler_and_a_cycle_are_incidents(self) -> None:
        late = {"member": 2, "rank": 1, "step": 40, "phase": "compute", "late": 0.03, "ratio": 0.3}
        sides = [event("faulted", 9, cause="timeout", member=r + 1, rank=r) for r in (-1, 0, 1)]
        end = event("ended", 9, reason="mismatch", message="a cycle")
        self.write(0, [event("straggled", 5, **late), *sides, end])
        straggler, cycle = self.incidents()
        self.assert_has(straggler, cause="straggler", culprits=[1], step=40)
        self.assertRegex(straggler["faults"][0]["evidence"], "30% slower.*30 ms.*compute")
        self.assert_has(cycle, cause="deadlock", culprits=[0, 1], outcome="ended")

    def test_names_stay_text(self) -> None:
        self.write_roll_back(HOSTILE + "\x1b[2J")
        self.assertEqual(self.incidents()[0]["faults"][0]["evidence"], HOSTILE + "\x1b[2J")
        self.assertNotIn("\x1b", self.regroup("explain", "run"))
        self.assertGreaterEqual(self.page().text.count(HOSTILE), 6)
        kinds = {each["ph"] for each in self.events() if each["name"].startswith(HOSTILE)}
        self.assertEqual(kinds, {"C", "X"})
        (self.folder / "run").rename(self.folder / '<script src="x">')
        (self.folder / "run").symlink_to('<script src="x">')
        self.assertIn('<script src="x">', self.page().text)

    def test_damage_is_named_and_the_rest_is_read(self) -> None:
        self.write_roll_back()
        journal = self.trace / "member-1-1.jsonl"
        lines = journal.read_bytes().splitlines(keepends=True)
        lines[4:4] = [b"\0" * 500 + b"\n", b'{"event":"invented later","time":1}\n']
        journal.write_bytes(b"".join(lines))
        (self.trace / "later.jsonl").write_text('{"format":"regroup-journal","version":2}\n')
        with open(self.trace / "huge.jsonl", "wb") as huge:
            huge.truncate(1 << 30)
        self.assert_has(self.incidents()[0], steps_redone=5)
        text = self.page().text
        for part in ("damaged lines are left out (1)", "version 2", "past the limit"):
            self.assertIn(part, text)

    def test_a_long_run_gives_a_small_page(self) -> None:
        self.write(1, [event("seated", 0, rank=0, world=1), *steps(1, 20_000, 0)])
        self.assertLess(len(self.regroup("report", "run", "-o", "-")), 60_000)

    def test_only_the_launches_of_the_last_job_are_shown(self) -> None:
        for launch, first in ((1, 1), (2, 1), (3, 6)):
            fault = event("faulted", 100 * launch + 6, cause="died", member=1, rank=launch)
            self.write(1, [*steps(first, first + 4, 100 * launch), fault], launch=launch)
        self.assertEqual([each["culprits"] for each in self.incidents()], [[2], [3]])
        self.assertEqual(len(self.incidents("--all")), 3)

    def test_wrong_usage_is_named(self) -> None:
        self.assertIn("is not a folder", self.refusal(2, "explain", "missing"))
        self.assertIn("holds no record", self.refusal(2, "report", "."))
        self.assertIn("name the job's run folder", self.refusal(2, "explain"))
        self.assertIn("no job of yours", self.refusal(2, "status", "."))
        self.assertIn("--interval", self.refusal(2, "status", ".", "--interval", "0s"))
        self.assertIn("--listen", self.refusal(2, "metrics", ".", "--listen", "65536"))
        self.trace.mkdir(parents=True)
        self.assertEqual(self.incidents(), [])
        self.assertIn("No member has joined", self.page().text)
        self.assertIn("No space left", self.refusal(1, "report", "run", "-o", "/dev/full"))
        self.assertIn("no flight ring", self.refusal(1, "flight", "run"))
